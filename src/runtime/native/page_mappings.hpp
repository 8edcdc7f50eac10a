#pragma once

#include "driver/link/memory_server.hpp"

// The driver's calls on the handles and mappings of memory from cuMemCreate. Until that memory has
// moved, the driver gets each call as the program made it. These are members of `MemoryServer`.
namespace moorage::native {

CUresult name_pages(CUmemGenericAllocationHandle* pages) noexcept;
CUresult retain_pages(CUmemGenericAllocationHandle* pages, void* address) noexcept;
CUresult release_pages(CUmemGenericAllocationHandle pages) noexcept;
CUresult get_properties(CUmemAllocationProp* properties,
                        CUmemGenericAllocationHandle pages) noexcept;
CUresult map_pages(CUdeviceptr address, std::size_t bytes, std::size_t offset,
                   CUmemGenericAllocationHandle pages, unsigned long long flags) noexcept;
CUresult unmap_pages(CUdeviceptr address, std::size_t bytes) noexcept;
CUresult set_access(CUdeviceptr address, std::size_t bytes, const CUmemAccessDesc* access,
                    std::size_t count) noexcept;
CUresult free_addresses(CUdeviceptr address, std::size_t bytes) noexcept;

}  // namespace moorage::native
