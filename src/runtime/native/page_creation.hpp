#pragma once

#include "driver/link/memory_server.hpp"

namespace moorage::native {

/// As the member of `MemoryServer`.
CUresult create_pages(const char* library, CUmemGenericAllocationHandle* pages, std::size_t bytes,
                      const CUmemAllocationProp* properties, DriverCall create) noexcept;

}  // namespace moorage::native
