#pragma once

#include "driver/link/memory_server.hpp"

// cuMemAlloc, the stream-ordered allocations and their frees, as in `MemoryServer`.
namespace moorage::native {

CUresult allocate(const char* library, CUdeviceptr* address, std::size_t bytes) noexcept;
CUresult allocate_in_order(const char* library, CUdeviceptr* address, std::size_t bytes,
                           CUmemoryPool mempool, CUstream stream) noexcept;
CUresult free(CUdeviceptr address) noexcept;
CUresult free_in_order(CUdeviceptr address, CUstream stream) noexcept;

}  // namespace moorage::native
