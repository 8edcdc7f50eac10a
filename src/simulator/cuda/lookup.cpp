// cuGetProcAddress: entry points by name, CUDA version and default-stream mode.

#include <algorithm>
#include <type_traits>
#include <vector>

#include "simulator/cuda/api.hpp"

// The first version's symbol, which cuda.h renames.
extern "C" [[gnu::visibility("default")]] CUresult first_get_proc_address(
    const char* name, void** function, int version, cuuint64_t flags) __asm__("cuGetProcAddress");

namespace moorage::simulated {
namespace {

struct EntryPoint {
  std::string_view name;
  int since;  ///< The CUDA version that brought this signature.
  void* function;
  void* per_thread_function;
};

template <typename Argument>
Argument default_to_thread(Argument argument) {
  if constexpr (std::is_same_v<Argument, CUstream>) {
    if (argument == nullptr) return CU_STREAM_PER_THREAD;
  }
  return argument;
}

/// The variant of `Function` in which a null stream is the thread's own.
template <auto Function, typename... Arguments>
void* per_thread_variant(CUresult (*)(Arguments...)) {
  if constexpr ((std::is_same_v<Arguments, CUstream> || ...)) {
    return reinterpret_cast<void*>(
        +[](Arguments... arguments) { return Function(default_to_thread(arguments)...); });
  } else {
    return reinterpret_cast<void*>(Function);
  }
}

template <auto Function, auto PerThread = Function>
EntryPoint entry_point(std::string_view symbol, int since) {
  return {manual_name(symbol), since, reinterpret_cast<void*>(Function),
          per_thread_variant<PerThread>(PerThread)};
}

/// Newer versions of a function come first.
const std::vector<EntryPoint>& entry_points() {
#define MOORAGE_SINCE(version, name) entry_point<&(name)>(#name, version)
  static const auto* const table = new std::vector{
      MOORAGE_SINCE(2000, cuInit),
      MOORAGE_SINCE(2020, cuDriverGetVersion),
      MOORAGE_SINCE(6000, cuGetErrorName),
      MOORAGE_SINCE(6000, cuGetErrorString),
      MOORAGE_SINCE(12000, cuGetProcAddress),
      entry_point<&first_get_proc_address>("cuGetProcAddress", 11030),
      MOORAGE_SINCE(2000, cuDeviceGet),
      MOORAGE_SINCE(2000, cuDeviceGetCount),
      MOORAGE_SINCE(9020, cuDeviceGetUuid),
      MOORAGE_SINCE(2000, cuDeviceGetName),
      MOORAGE_SINCE(4010, cuDeviceGetPCIBusId),
      MOORAGE_SINCE(2000, cuDeviceGetAttribute),
      MOORAGE_SINCE(3020, cuDeviceTotalMem),
      MOORAGE_SINCE(4000, cuDeviceCanAccessPeer),
      MOORAGE_SINCE(7000, cuDevicePrimaryCtxRetain),
      MOORAGE_SINCE(7000, cuDevicePrimaryCtxRelease),
      MOORAGE_SINCE(7000, cuDevicePrimaryCtxReset),
      MOORAGE_SINCE(7000, cuDevicePrimaryCtxGetState),
      MOORAGE_SINCE(12050, cuCtxCreate_v4),
      MOORAGE_SINCE(11040, cuCtxCreate_v3),
      MOORAGE_SINCE(3020, cuCtxCreate_v2),
      MOORAGE_SINCE(4000, cuCtxDestroy),
      MOORAGE_SINCE(4000, cuCtxGetCurrent),
      MOORAGE_SINCE(4000, cuCtxSetCurrent),
      MOORAGE_SINCE(4000, cuCtxPushCurrent),
      MOORAGE_SINCE(4000, cuCtxPopCurrent),
      MOORAGE_SINCE(13000, cuCtxGetDevice_v2),
      MOORAGE_SINCE(2000, cuCtxGetDevice),
      MOORAGE_SINCE(2000, cuCtxSynchronize),
      MOORAGE_SINCE(4000, cuCtxEnablePeerAccess),
      MOORAGE_SINCE(12000, cuCtxGetId),
      MOORAGE_SINCE(7000, cuCtxGetFlags),
      MOORAGE_SINCE(12010, cuCtxSetFlags),
      MOORAGE_SINCE(12050, cuCtxRecordEvent),
      MOORAGE_SINCE(12040, cuDeviceGetDevResource),
      MOORAGE_SINCE(12040, cuDevResourceGenerateDesc),
      MOORAGE_SINCE(12040, cuGreenCtxCreate),
      MOORAGE_SINCE(12040, cuCtxFromGreenCtx),
      MOORAGE_SINCE(12040, cuGreenCtxDestroy),
      MOORAGE_SINCE(3020, cuMemAllocHost),
      MOORAGE_SINCE(2000, cuMemFreeHost),
      MOORAGE_SINCE(4000, cuPointerGetAttribute),
      MOORAGE_SINCE(7000, cuPointerGetAttributes),
      MOORAGE_SINCE(6000, cuPointerSetAttribute),
      MOORAGE_SINCE(3020, cuMemGetAddressRange),
      MOORAGE_SINCE(11000, cuMemRetainAllocationHandle),
      MOORAGE_SINCE(11070, cuMemGetHandleForAddressRange),
      MOORAGE_SINCE(3020, cuMemGetInfo),
      MOORAGE_SINCE(3020, cuMemAlloc),
      MOORAGE_SINCE(3020, cuMemAllocPitch),
      MOORAGE_SINCE(6000, cuMemAllocManaged),
      MOORAGE_SINCE(3020, cuMemFree),
      MOORAGE_SINCE(11020, cuMemAllocAsync),
      MOORAGE_SINCE(11020, cuMemFreeAsync),
      MOORAGE_SINCE(11020, cuMemAllocFromPoolAsync),
      MOORAGE_SINCE(11020, cuDeviceGetDefaultMemPool),
      MOORAGE_SINCE(11020, cuDeviceGetMemPool),
      MOORAGE_SINCE(11020, cuDeviceSetMemPool),
      MOORAGE_SINCE(11020, cuMemPoolCreate),
      MOORAGE_SINCE(11020, cuMemPoolDestroy),
      MOORAGE_SINCE(11020, cuMemPoolGetAttribute),
      MOORAGE_SINCE(11020, cuMemPoolSetAttribute),
      MOORAGE_SINCE(11020, cuMemPoolSetAccess),
      MOORAGE_SINCE(11020, cuMemPoolTrimTo),
      MOORAGE_SINCE(9020, cuStreamGetCtx),
      MOORAGE_SINCE(10020, cuMemGetAllocationGranularity),
      MOORAGE_SINCE(10020, cuMemAddressReserve),
      MOORAGE_SINCE(10020, cuMemAddressFree),
      MOORAGE_SINCE(10020, cuMemCreate),
      MOORAGE_SINCE(10020, cuMemRelease),
      MOORAGE_SINCE(10020, cuMemMap),
      MOORAGE_SINCE(10020, cuMemUnmap),
      MOORAGE_SINCE(10020, cuMemSetAccess),
      MOORAGE_SINCE(10020, cuMemGetAccess),
      MOORAGE_SINCE(10020, cuMemExportToShareableHandle),
      MOORAGE_SINCE(10020, cuMemImportFromShareableHandle),
      MOORAGE_SINCE(4010, cuIpcGetMemHandle),
      MOORAGE_SINCE(4010, cuIpcOpenMemHandle),
      MOORAGE_SINCE(4010, cuIpcCloseMemHandle),
      MOORAGE_SINCE(3020, cuMemsetD8Async),
      MOORAGE_SINCE(4000, cuMemcpyAsync),
      MOORAGE_SINCE(4000, cuMemcpyPeerAsync),
      MOORAGE_SINCE(3020, cuMemcpyDtoDAsync),
      MOORAGE_SINCE(3020, cuMemcpyDtoHAsync),
      MOORAGE_SINCE(3020, cuMemcpyHtoDAsync),
      entry_point<&cuMemcpyDtoH, &cuMemcpyDtoH_v2_ptds>("cuMemcpyDtoH", 3020),
      entry_point<&cuMemcpyHtoD, &cuMemcpyHtoD_v2_ptds>("cuMemcpyHtoD", 3020),
      MOORAGE_SINCE(12020, cuMemAdvise),
      MOORAGE_SINCE(12020, cuMemPrefetchAsync),
      MOORAGE_SINCE(2000, cuStreamCreate),
      MOORAGE_SINCE(4000, cuStreamDestroy),
      MOORAGE_SINCE(12000, cuStreamGetId),
      MOORAGE_SINCE(2000, cuStreamQuery),
      MOORAGE_SINCE(2000, cuStreamSynchronize),
      MOORAGE_SINCE(3020, cuStreamWaitEvent),
      MOORAGE_SINCE(10000, cuStreamIsCapturing),
      MOORAGE_SINCE(10010, cuStreamBeginCapture),
      MOORAGE_SINCE(10000, cuStreamEndCapture),
      MOORAGE_SINCE(12030, cuStreamGetCaptureInfo),
      MOORAGE_SINCE(10010, cuThreadExchangeStreamCaptureMode),
      MOORAGE_SINCE(10000, cuLaunchHostFunc),
      MOORAGE_SINCE(4000, cuLaunchKernel),
      MOORAGE_SINCE(9000, cuLaunchCooperativeKernel),
      entry_point<&cuLaunchKernelEx, &cuLaunchKernelEx_ptsz>("cuLaunchKernelEx", 11060),
      MOORAGE_SINCE(12040, cuFuncGetParamInfo),
      MOORAGE_SINCE(12040, cuKernelGetParamInfo),
      MOORAGE_SINCE(12080, cuEventElapsedTime),
      entry_point<&first_event_elapsed_time>("cuEventElapsedTime", 2000),
      MOORAGE_SINCE(2000, cuEventCreate),
      MOORAGE_SINCE(4000, cuEventDestroy),
      MOORAGE_SINCE(2000, cuEventRecord),
      MOORAGE_SINCE(2000, cuEventQuery),
      MOORAGE_SINCE(2000, cuEventSynchronize),
      MOORAGE_SINCE(11030, cuUserObjectCreate),
      MOORAGE_SINCE(11030, cuUserObjectRelease),
      MOORAGE_SINCE(11030, cuGraphRetainUserObject),
      MOORAGE_SINCE(10000, cuGraphDestroy),
      MOORAGE_SINCE(11040, cuGraphInstantiateWithFlags),
      MOORAGE_SINCE(10000, cuGraphLaunch),
      MOORAGE_SINCE(10000, cuGraphExecDestroy),
  };
#undef MOORAGE_SINCE
  return *table;
}

}  // namespace

bool implements(std::string_view function) {
  return std::ranges::count(entry_points(), function, &EntryPoint::name) > 0;
}

}  // namespace moorage::simulated

using namespace moorage::simulated;

CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* status) {
  if (name == nullptr || function == nullptr || version > driver_version ||
      flags > CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  *function = nullptr;
  auto outcome = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  for (const EntryPoint& candidate : entry_points()) {
    if (candidate.name != name) continue;
    outcome = CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
    if (candidate.since > version) continue;
    outcome = CU_GET_PROC_ADDRESS_SUCCESS;
    *function = flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM
                    ? candidate.per_thread_function
                    : candidate.function;
    break;
  }
  if (status != nullptr) *status = outcome;
  return CUDA_SUCCESS;
}

CUresult first_get_proc_address(const char* name, void** function, int version, cuuint64_t flags) {
  const CUresult result = cuGetProcAddress(name, function, version, flags, nullptr);
  return result == CUDA_SUCCESS && *function == nullptr ? CUDA_ERROR_NOT_FOUND : result;
}
