#pragma once

// The driver's declarations, made visible so that their definitions here are exported.
#pragma GCC visibility push(default)
#include <cuda.h>

// Per-thread and older versions, which drivers export and cuda.h does not declare.
extern "C" {
CUresult cuMemcpyDtoH_v2_ptds(void* target, CUdeviceptr source, size_t bytes);
CUresult cuMemcpyHtoD_v2_ptds(CUdeviceptr target, const void* source, size_t bytes);
CUresult cuLaunchKernelEx_ptsz(const CUlaunchConfig* config, CUfunction function, void** parameters,
                               void** extra);
CUresult first_event_elapsed_time(float* milliseconds, CUevent start,
                                  CUevent end) __asm__("cuEventElapsedTime");
CUresult cuCtxCreate_v2(CUcontext* context, unsigned flags, CUdevice device);
CUresult cuCtxCreate_v3(CUcontext* context, CUexecAffinityParam* affinity, int count,
                        unsigned flags, CUdevice device);
}
#pragma GCC visibility pop

#include <string_view>

namespace moorage::simulated {

constexpr int driver_version = 13000;

/// Ends the entry point that is running, with this result.
struct Refusal {
  CUresult result;
};

inline void require(bool condition, CUresult otherwise = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw Refusal{otherwise};
}

/// "cuMemAlloc" for "cuMemAlloc_v2".
constexpr std::string_view manual_name(std::string_view symbol) {
  return symbol.substr(0, symbol.find('_'));
}

/// Whether the simulated driver has the function with this name from the manual.
[[nodiscard]] bool implements(std::string_view function);

}  // namespace moorage::simulated
