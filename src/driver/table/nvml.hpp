#pragma once

#include <nvml.h>

// nvml.h turns some of these names into versioned ones, for the members and the symbols alike.
#define MOORAGE_NVML_REQUIRED(X) \
  X(nvmlInit)                    \
  X(nvmlErrorString)             \
  X(nvmlDeviceGetCount)          \
  X(nvmlDeviceGetHandleByIndex)  \
  X(nvmlDeviceGetUUID)

// Where the driver lacks one of these, calling it gives NVML_ERROR_FUNCTION_NOT_FOUND.
#define MOORAGE_NVML_OPTIONAL(X)           \
  X(nvmlSystemGetDriverVersion)            \
  X(nvmlDeviceGetHandleByUUID)             \
  X(nvmlDeviceGetName)                     \
  X(nvmlDeviceGetPciInfo)                  \
  X(nvmlDeviceGetMemoryInfo)               \
  X(nvmlDeviceGetUtilizationRates)         \
  X(nvmlDeviceGetComputeRunningProcesses)  \
  X(nvmlDeviceGetGraphicsRunningProcesses) \
  X(nvmlDeviceGetCudaComputeCapability)    \
  X(nvmlDeviceGetCpuAffinity)              \
  X(nvmlDeviceGetAddressingMode)           \
  X(nvmlDeviceGetMigMode)                  \
  X(nvmlDeviceGetMaxMigDeviceCount)        \
  X(nvmlDeviceGetMigDeviceHandleByIndex)   \
  X(nvmlDeviceGetGpuInstanceId)            \
  X(nvmlDeviceGetComputeInstanceId)

namespace moorage {

struct Nvml {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a name being declared.
#define MOORAGE_MEMBER(name) decltype(&::name) name = nullptr;
  MOORAGE_NVML_REQUIRED(MOORAGE_MEMBER)
  MOORAGE_NVML_OPTIONAL(MOORAGE_MEMBER)
#undef MOORAGE_MEMBER
};

/// Loads and initialises NVML on first use. That does not start CUDA.
/// Throws `Error` if the library is missing or the driver does not answer.
[[nodiscard]] const Nvml& nvml();

}  // namespace moorage
