#include "driver/gpu/copy_stream.hpp"

namespace moorage::gpu {

CUstream CopyStream::handle() {
  const std::uint64_t resets = Context::resets_of(context_->ordinal());
  if (handle_ == nullptr || resets_ != resets) {
    handle_ = nullptr;
    cuda().check(cuda().cuStreamCreate(&handle_, CU_STREAM_NON_BLOCKING), "making a stream");
    resets_ = resets;
  }
  return handle_;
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
