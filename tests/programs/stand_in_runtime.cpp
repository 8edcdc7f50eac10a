// As much of CUDA's runtime, over the simulated driver, as PyTorch needs to make and free tensors.
// Loaded before PyTorch, it hides these functions of the real one, which cannot start there.
#include <cuda.h>
#include <cuda_runtime_api.h>

namespace {

thread_local int current_device = 0;

/// The two number their common errors alike.
cudaError_t translated(CUresult result) { return static_cast<cudaError_t>(result); }

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  cuInit(0);
  return translated(cuDeviceGetCount(count));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  properties->major = 9;
  return translated(cuDeviceTotalMem(&properties->totalGlobalMem, device));
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  CUcontext context = nullptr;
  if (const CUresult result = cuDevicePrimaryCtxRetain(&context, device)) return translated(result);
  current_device = device;
  return translated(cuCtxSetCurrent(context));
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  cudaSetDevice(current_device);
  return translated(cuMemGetInfo(free, total));
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -1;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  cudaSetDevice(current_device);
  return translated(cuStreamCreate(stream, flags));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
