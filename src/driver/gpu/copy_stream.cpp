#include "driver/gpu/copy_stream.hpp"

#include "driver/gpu/device.hpp"

namespace moorage::gpu {

CUstream CopyStream::handle() {
  const std::shared_ptr<Context>& context = Device::Scope::context();
  for (const Made& made : made_) {
    if (made.context.lock() == context && made.life == context->life()) return made.handle;
  }
  if (context->handle() == nullptr) cuda().fail(CUDA_ERROR_INVALID_CONTEXT, "making a stream");
  std::erase_if(made_, [&](const Made& made) {
    return made.context.expired() || made.context.lock() == context;
  });
  CUstream handle = nullptr;
  cuda().check(cuda().cuStreamCreate(&handle, CU_STREAM_NON_BLOCKING), "making a stream");
  made_.push_back({context, context->life(), handle});
  return handle;
}

void CopyStream::copy(std::uint64_t to, std::uint64_t from, std::uint64_t bytes) {
  cuda().check(cuda().cuMemcpyAsync(to, from, bytes, handle()), "copying a page");
}

void CopyStream::check() {
  const CUresult result = cuda().cuStreamQuery(handle());
  if (result != CUDA_ERROR_NOT_READY) cuda().check(result, "asking whether the GPU has failed");
}

bool is_bad_access(const CudaError& error) {
  return error.result() == CUDA_ERROR_ILLEGAL_ADDRESS || error.result() == CUDA_ERROR_LAUNCH_FAILED;
}

bool is_lasting(const CudaError& error) {
  switch (error.result()) {
    case CUDA_ERROR_DEINITIALIZED:
    case CUDA_ERROR_ECC_UNCORRECTABLE:
    case CUDA_ERROR_LAUNCH_TIMEOUT:
    case CUDA_ERROR_ASSERT:
    case CUDA_ERROR_HARDWARE_STACK_ERROR:
    case CUDA_ERROR_ILLEGAL_INSTRUCTION:
    case CUDA_ERROR_MISALIGNED_ADDRESS:
    case CUDA_ERROR_INVALID_ADDRESS_SPACE:
    case CUDA_ERROR_INVALID_PC:
      return true;
    default:
      return is_bad_access(error);
  }
}

}  // namespace moorage::gpu
