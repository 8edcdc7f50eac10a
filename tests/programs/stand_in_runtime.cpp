// As much of CUDA's runtime, over the simulated driver, as PyTorch needs for tensors, streams,
// memory pools and graphs. Kernels are accepted and do nothing; copies are real. Loaded before
// PyTorch, it hides these functions of the real runtime, which cannot start there.
#include <cuda.h>
#include <cuda_runtime_api.h>

namespace {

thread_local int current_device = 0;

cudaError_t make_current(int device) {
  CUcontext context = nullptr;
  CUresult result = cuDevicePrimaryCtxRetain(&context, device);
  if (result == CUDA_SUCCESS) result = cuCtxSetCurrent(context);
  if (result == CUDA_SUCCESS) current_device = device;
  return static_cast<cudaError_t>(result);
}

/// Calls the driver as the runtime does, with a context current. The two number their errors and
/// enumerations alike.
template <typename... Parameters, typename... Arguments>
cudaError_t call(CUresult (*function)(Parameters...), Arguments... arguments) {
  CUcontext context = nullptr;
  cuCtxGetCurrent(&context);
  if (context == nullptr) make_current(current_device);
  return static_cast<cudaError_t>(function((Parameters)arguments...));
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,bugprone-reserved-identifier)
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return call(cuDriverGetVersion, version); }

// Devices.

cudaError_t cudaGetDeviceCount(int* count) {
  cuInit(0);
  return static_cast<cudaError_t>(cuDeviceGetCount(count));
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  properties->major = 9;
  return static_cast<cudaError_t>(cuDeviceTotalMem(&properties->totalGlobalMem, device));
}
cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int device) { return make_current(device); }
cudaError_t cudaDeviceSynchronize() { return call(cuCtxSynchronize); }

// Memory.

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return call(cuMemGetInfo, free, total); }
cudaError_t cudaMalloc(void** pointer, size_t bytes) { return call(cuMemAlloc, pointer, bytes); }
cudaError_t cudaFree(void* pointer) { return call(cuMemFree, pointer); }
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (kind == cudaMemcpyDeviceToDevice) return call(cuMemcpyDtoDAsync, to, from, bytes, stream);
  if (const cudaError_t error = call(cuStreamSynchronize, stream)) return error;
  return kind == cudaMemcpyHostToDevice ? call(cuMemcpyHtoD, to, from, bytes)
                                        : call(cuMemcpyDtoH, to, from, bytes);
}

// Streams and events.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -1;
  return call(+[] { return CUDA_SUCCESS; });  // The range is a context's, so the runtime opens one.
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  return call(cuStreamCreate, stream, flags);
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return call(cuStreamSynchronize, stream); }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return call(cuStreamWaitEvent, stream, event, flags);
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return call(cuEventCreate, event, flags);
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return call(cuEventRecord, event, stream);
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return call(cuEventRecord, event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) { return call(cuEventQuery, event); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return call(cuEventSynchronize, event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return call(cuEventDestroy, event); }

// Other processes. An event is not really shared: the sender of a tensor must synchronise.

cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* handle, cudaEvent_t /*event*/) {
  *handle = {};
  return cudaSuccess;
}
cudaError_t cudaIpcOpenEventHandle(cudaEvent_t* event, cudaIpcEventHandle_t /*handle*/) {
  return call(cuEventCreate, event, CU_EVENT_DISABLE_TIMING);
}
cudaError_t cudaIpcOpenMemHandle(void** pointer, cudaIpcMemHandle_t handle, unsigned flags) {
  return call(cuIpcOpenMemHandle, pointer, *reinterpret_cast<CUipcMemHandle*>(&handle), flags);
}
cudaError_t cudaIpcCloseMemHandle(void* pointer) { return call(cuIpcCloseMemHandle, pointer); }
/// PyTorch insists on finding some functions that the simulator lacks, and that it never calls
/// here.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult* outcome) {
  cuGetProcAddress(name, function, static_cast<int>(version), flags, nullptr);
  if (*function == nullptr) {
    *function = reinterpret_cast<void*>(+[] { return CUDA_ERROR_NOT_SUPPORTED; });
  }
  if (outcome != nullptr) *outcome = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// Graphs.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return call(cuThreadExchangeStreamCaptureMode, mode);
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return call(cuStreamBeginCapture, stream, mode);
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return call(cuStreamEndCapture, stream, graph);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return call(cuStreamIsCapturing, stream, status);
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData** edges, size_t* count) {
  return call(cuStreamGetCaptureInfo, stream, status, id, graph, dependencies, edges, count);
}
/// PyTorch asks only so as to warn of an empty graph.
cudaError_t cudaGraphGetNodes(cudaGraph_t /*graph*/, cudaGraphNode_t* /*nodes*/, size_t* count) {
  *count = 1;
  return cudaSuccess;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  return call(cuGraphInstantiateWithFlags, executable, graph, flags);
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return call(cuGraphLaunch, executable, stream);
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return call(cuGraphExecDestroy, executable);
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return call(cuGraphDestroy, graph); }

// What nvcc makes of a kernel's launch.

extern "C" {
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, void*) { return 0; }
cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void*) { return cudaSuccess; }
cudaError_t __cudaGetKernel(cudaKernel_t*, const void*) { return cudaSuccess; }
cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3, dim3, void**, size_t, cudaStream_t) {
  return cudaSuccess;
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name,bugprone-reserved-identifier)
