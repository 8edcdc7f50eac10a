// The exported variants in which a null stream is the thread's own. cuGetProcAddress makes its own.

#include "simulator/cuda/api.hpp"

namespace {

CUstream or_own(CUstream stream) { return stream != nullptr ? stream : CU_STREAM_PER_THREAD; }

}  // namespace

CUresult cuLaunchKernelEx_ptsz(const CUlaunchConfig* config, CUfunction function, void** parameters,
                               void** extra) {
  if (config == nullptr) return cuLaunchKernelEx(config, function, parameters, extra);
  CUlaunchConfig changed = *config;
  changed.hStream = or_own(config->hStream);
  return cuLaunchKernelEx(&changed, function, parameters, extra);
}

#pragma GCC visibility push(default)
extern "C" {

CUresult cuLaunchKernel_ptsz(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                             unsigned block_x, unsigned block_y, unsigned block_z,
                             unsigned shared_bytes, CUstream stream, void** parameters,
                             void** extra) {
  return cuLaunchKernel(function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes,
                        or_own(stream), parameters, extra);
}

CUresult cuLaunchCooperativeKernel_ptsz(CUfunction function, unsigned grid_x, unsigned grid_y,
                                        unsigned grid_z, unsigned block_x, unsigned block_y,
                                        unsigned block_z, unsigned shared_bytes, CUstream stream,
                                        void** parameters) {
  return cuLaunchCooperativeKernel(function, grid_x, grid_y, grid_z, block_x, block_y, block_z,
                                   shared_bytes, or_own(stream), parameters);
}

CUresult cuGraphLaunch_ptsz(CUgraphExec instance, CUstream stream) {
  return cuGraphLaunch(instance, or_own(stream));
}

CUresult cuMemsetD8Async_ptsz(CUdeviceptr address, unsigned char value, size_t bytes,
                              CUstream stream) {
  return cuMemsetD8Async(address, value, bytes, or_own(stream));
}

CUresult cuMemcpyAsync_ptsz(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
  return cuMemcpyAsync(target, source, bytes, or_own(stream));
}

}  // extern "C"
#pragma GCC visibility pop
