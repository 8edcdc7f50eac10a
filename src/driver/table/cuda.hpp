#pragma once

#include <cuda.h>

#include <string_view>

#include "base/error.hpp"

// Entry points that every CUDA 12 driver has. cuda.h turns some of these names into versioned
// ones (cuMemAlloc_v2), for the members and for the symbols alike.
#define MOORAGE_CUDA_FUNCTIONS(X)      \
  X(cuInit)                            \
  X(cuDriverGetVersion)                \
  X(cuGetErrorName)                    \
  X(cuDeviceGet)                       \
  X(cuDeviceGetCount)                  \
  X(cuDeviceGetUuid)                   \
  X(cuDeviceGetPCIBusId)               \
  X(cuDeviceGetName)                   \
  X(cuDeviceGetAttribute)              \
  X(cuDeviceTotalMem)                  \
  X(cuDeviceCanAccessPeer)             \
  X(cuDevicePrimaryCtxRetain)          \
  X(cuDevicePrimaryCtxRelease)         \
  X(cuDevicePrimaryCtxGetState)        \
  X(cuCtxGetCurrent)                   \
  X(cuCtxSetCurrent)                   \
  X(cuCtxPushCurrent)                  \
  X(cuCtxPopCurrent)                   \
  X(cuCtxGetDevice)                    \
  X(cuCtxGetFlags)                     \
  X(cuCtxGetId)                        \
  X(cuCtxSynchronize)                  \
  X(cuCtxEnablePeerAccess)             \
  X(cuMemGetInfo)                      \
  X(cuMemAlloc)                        \
  X(cuMemAllocManaged)                 \
  X(cuMemAllocHost)                    \
  X(cuDeviceGetMemPool)                \
  X(cuDeviceGetDefaultMemPool)         \
  X(cuMemPoolCreate)                   \
  X(cuMemPoolDestroy)                  \
  X(cuMemPoolGetAttribute)             \
  X(cuMemPoolSetAttribute)             \
  X(cuMemPoolSetAccess)                \
  X(cuMemPoolTrimTo)                   \
  X(cuStreamGetCtx)                    \
  X(cuMemFree)                         \
  X(cuPointerGetAttributes)            \
  X(cuPointerGetAttribute)             \
  X(cuMemGetAllocationGranularity)     \
  X(cuMemAddressReserve)               \
  X(cuMemAddressFree)                  \
  X(cuMemCreate)                       \
  X(cuMemRelease)                      \
  X(cuMemMap)                          \
  X(cuMemUnmap)                        \
  X(cuMemSetAccess)                    \
  X(cuMemExportToShareableHandle)      \
  X(cuMemImportFromShareableHandle)    \
  X(cuIpcGetMemHandle)                 \
  X(cuIpcOpenMemHandle)                \
  X(cuIpcCloseMemHandle)               \
  X(cuMemsetD8Async)                   \
  X(cuMemcpyDtoH)                      \
  X(cuMemcpyHtoD)                      \
  X(cuStreamCreate)                    \
  X(cuStreamDestroy)                   \
  X(cuStreamGetId)                     \
  X(cuStreamQuery)                     \
  X(cuStreamSynchronize)               \
  X(cuStreamWaitEvent)                 \
  X(cuStreamIsCapturing)               \
  X(cuStreamEndCapture)                \
  X(cuStreamBeginCapture)              \
  X(cuThreadExchangeStreamCaptureMode) \
  X(cuLaunchHostFunc)                  \
  X(cuEventCreate)                     \
  X(cuEventDestroy)                    \
  X(cuEventRecord)                     \
  X(cuEventQuery)                      \
  X(cuEventSynchronize)                \
  X(cuUserObjectCreate)                \
  X(cuUserObjectRelease)               \
  X(cuGraphRetainUserObject)           \
  X(cuGraphDestroy)

namespace moorage {

/// The CUDA driver's entry points, looked up once.
struct Cuda {
  // NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a declarator.
#define MOORAGE_DECLARE(name) decltype(&::name) name = nullptr;
  MOORAGE_CUDA_FUNCTIONS(MOORAGE_DECLARE)
  // Null before CUDA 12.2 (the first two), 12.3 and 12.5.
  MOORAGE_DECLARE(cuMemAdvise)
  MOORAGE_DECLARE(cuMemPrefetchAsync)
  MOORAGE_DECLARE(cuStreamGetCaptureInfo)
  MOORAGE_DECLARE(cuCtxRecordEvent)
  MOORAGE_DECLARE(cuCtxSetFlags)  ///< Null before CUDA 12.1.
  // Null before CUDA 12.4.
  MOORAGE_DECLARE(cuFuncGetParamInfo)
  MOORAGE_DECLARE(cuKernelGetParamInfo)
  MOORAGE_DECLARE(cuMemcpyAsync)
  decltype(&::cuEventElapsedTime) event_elapsed_time = nullptr;  ///< The version that all have.
  // The simulator lacks these two.
  MOORAGE_DECLARE(cuMemcpy)
  MOORAGE_DECLARE(cuMemHostRegister)
#undef MOORAGE_DECLARE

  /// Throws `CudaError` unless `result` is success.
  void check(CUresult result, std::string_view operation) const {
    if (result != CUDA_SUCCESS) [[unlikely]] {
      fail(result, operation);
    }
  }
  [[noreturn]] void fail(CUresult result, std::string_view operation) const;
};

class CudaError : public Error {
 public:
  CudaError(CUresult result, const std::string& message) : Error{message}, result_{result} {}
  [[nodiscard]] CUresult result() const { return result_; }

 private:
  CUresult result_;
};

/// Loads libcuda.so.1 on first use, or throws `Error`. It does not call `cuInit`.
[[nodiscard]] const Cuda& cuda();

}  // namespace moorage
