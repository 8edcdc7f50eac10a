#pragma once

#include <cstddef>

#include "moorage/moorage.h"

// What the Python extension and PyTorch's bridge need of the library beyond its public C API. It
// may change in any release.
extern "C" {
/// A limit as `moorage limit` takes it, for moorage_pool_set_limit. Starts CUDA.
MOORAGE_API moorage_status moorage_private_read_limit(moorage_pool* pool, const char* text,
                                                      uint64_t* bytes) noexcept;
/// Whether the program has put a hook of its own on cuMemAlloc.
MOORAGE_API int moorage_private_is_allocation_hooked() noexcept;
// gpu/staging.hpp describes these.
MOORAGE_API moorage_status moorage_private_open_staging() noexcept;
MOORAGE_API moorage_status moorage_private_download(const void* source, void* target,
                                                    std::size_t bytes) noexcept;
MOORAGE_API moorage_status moorage_private_upload(const void* source, void* target,
                                                  std::size_t bytes) noexcept;
}
