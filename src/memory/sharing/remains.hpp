#pragma once

#include <string>

#include "memory/pool/pool.hpp"

// What a process still has on a GPU when its pool has given up all that it can.
namespace moorage::peers {

/// Whether any of the pages of a started pool's own blocks is pinned on the GPU.
[[nodiscard]] bool has_pinned_pages(pool::Pool& pool);

/// A space and a sentence with each part and its reason, but for the pool's own pages. Nothing if
/// the process has nothing there.
[[nodiscard]] std::string remains_beside(pool::Pool& pool);

}  // namespace moorage::peers
