#pragma once

#include <vector>

#include "pool/pool.hpp"

namespace moorage::pool {

/// The process's pool for a CUDA ordinal, set up from the environment at the first call. It is
/// never destroyed: objects may free into it at any time during exit.
[[nodiscard]] Pool& shared_pool(int device);
[[nodiscard]] std::vector<Pool*> shared_pools();

}  // namespace moorage::pool
