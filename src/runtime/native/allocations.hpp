#pragma once

#include "driver/link/memory_server.hpp"

// cuMemAlloc, the stream-ordered allocations, their frees and cuMemGetInfo, as in `MemoryServer`.
namespace moorage::native {

CUresult allocate(const char* library, CUdeviceptr* address, std::size_t bytes) noexcept;
CUresult allocate_in_order(const char* library, CUdeviceptr* address, std::size_t bytes,
                           CUmemoryPool mempool, CUstream stream) noexcept;
CUresult free(CUdeviceptr address) noexcept;
CUresult free_in_order(CUdeviceptr address, CUstream stream) noexcept;
CUresult get_info(std::size_t* free, std::size_t* total) noexcept;

}  // namespace moorage::native
