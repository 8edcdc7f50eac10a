#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <moorage/moorage.h>

#include <vector>

/// As in the library's private_api.hpp, which is not installed.
extern "C" MOORAGE_API int moorage_private_is_allocation_hooked() noexcept;

namespace moorage::torch_bridge {

namespace caching = c10::cuda::CUDACachingAllocator;

/// Runs `object.call` where the installed PyTorch declares that member.
#define MOORAGE_IF_DECLARED(object, call)                 \
  [&](auto& target) {                                     \
    if constexpr (requires { target.call; }) target.call; \
  }(object)

inline void check(moorage_status status) {
  TORCH_CHECK(status == MOORAGE_OK, moorage_last_error());
}

inline moorage_stats stats_of(moorage_pool* pool) {
  moorage_stats stats;
  check(moorage_pool_stats(pool, &stats, sizeof stats));
  return stats;
}

/// In order of address.
inline std::vector<moorage_block> blocks_of(moorage_pool* pool) {
  std::vector<moorage_block> blocks;
  const auto keep = [](const moorage_block* block, void* all) {
    static_cast<std::vector<moorage_block>*>(all)->push_back(*block);
  };
  check(moorage_visit_blocks(pool, keep, &blocks));
  return blocks;
}

}  // namespace moorage::torch_bridge
