#pragma once

#include <cstdint>

#include "driver/link/memory_server.hpp"

// The driver's own pools for stream-ordered memory. They keep their handles and settings, and we
// add the served blocks to their figures.
namespace moorage::native {

/// `mempool`, or for null the device's current one, if the pool can stand in for it there. Null for
/// one that other processes may open, that has a size limit or that holds a special kind of memory.
[[nodiscard]] CUmemoryPool ordinary_mempool(CUmemoryPool mempool, int device);
[[nodiscard]] std::uint64_t release_threshold(CUmemoryPool mempool);

// As in `MemoryServer`.
CUresult create_mempool(CUmemoryPool* mempool, const CUmemPoolProps* properties) noexcept;
CUresult destroy_mempool(CUmemoryPool mempool) noexcept;
CUresult get_mempool_attribute(CUmemoryPool mempool, CUmemPool_attribute which,
                               void* value) noexcept;
CUresult set_mempool_attribute(CUmemoryPool mempool, CUmemPool_attribute which,
                               void* value) noexcept;
CUresult set_mempool_access(CUmemoryPool mempool, const CUmemAccessDesc* access,
                            std::size_t count) noexcept;
CUresult trim_mempool(CUmemoryPool mempool, std::size_t keep_bytes) noexcept;

}  // namespace moorage::native
