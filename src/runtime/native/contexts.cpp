#include "runtime/native/contexts.hpp"

#include <algorithm>

#include "runtime/native/answer.hpp"
#include "runtime/native/libraries.hpp"
#include "runtime/native/returner.hpp"
#include "runtime/native/routes.hpp"
#include "runtime/process/paging_connection.hpp"
#include "runtime/process/pools.hpp"
#include "runtime/process/sharer.hpp"

namespace moorage::native {
namespace {

using pool::Pool;

/// We hear nothing of a reset that fails.
constexpr std::chrono::seconds kLongestReset{5};
/// A call in another context may be waiting for work that in turn waits for the releasing thread.
constexpr std::chrono::milliseconds kPatienceAtRelease{100};

Pool* started_pool(int device) {
  Pool* pool = runtime::find_shared_pool(device);
  return pool != nullptr && pool->has_started() ? pool : nullptr;
}

/// Mempools and other contexts outlive the primary one.
bool outlives_primary(const Origin& origin) {
  return origin.source().mempool != nullptr || origin.source().context != nullptr;
}

bool has_blocks_that_outlive_primary(int device) {
  const std::lock_guard lock{origins().mutex};
  return std::ranges::any_of(origins().all(), [&](const Origin& origin) {
    return origin.source().device == device && outlives_primary(origin) && origin.used() > 0;
  });
}

/// The thread that returns memory would open the context again, or call the driver as it ends.
void keep_nothing_on(int device) {
  forgive_debt(device);
  const std::lock_guard lock{origins().mutex};
  for (Origin& origin : origins().all()) {
    if (origin.source().device != device) continue;
    origin.end_period();
    origin.keep_at_most(0);
  }
}

/// Needs `pause_returning`.
void start_afresh(Pool& pool) {
  ++routes_edition;
  const bool maps_pages = pool.maps_pages();
  const bool has_survivors =
      pool.start_afresh([](pool::Tag tag) { return outlives_primary(origins()[tag]); });
  std::unique_lock lock{origins().mutex};
  for (Origin& origin : origins().all()) {
    if (origin.source().device != pool.ordinal()) continue;
    // Where pages are mapped, a stream of another context may have just been given a block.
    const bool may_survive = has_survivors || maps_pages;
    if (!may_survive || !outlives_primary(origin)) origin.forget_blocks();
  }
  lock.unlock();
  keep_nothing_on(pool.ordinal());
}

}  // namespace

CUresult routes_changed() noexcept {
  ++routes_edition;
  return CUDA_SUCCESS;
}

CUresult context_closed(CUcontext context) noexcept {
  routes_changed();
  return answer([&] {
    std::unique_lock lock{origins().mutex};
    const auto is_its = [&](const Origin& origin) {
      const auto& owner = origin.source().context;
      return origin.is_open() && owner && owner->handle() == context && !owner->lease();
    };
    const auto found = std::ranges::find_if(origins().all(), is_its);
    if (found == origins().all().end()) return CUDA_SUCCESS;
    Origin& origin = *found;
    const pool::Tag tag = origins().find(origin.source());
    lock.unlock();
    Pool& pool = runtime::shared_pool(origin.source().device);

    for (const pool::RangeView& block : pool.live_ranges()) {
      if (block.tag == tag) Pool::free(block.extent.start, MOORAGE_STREAM_ANY);
    }
    lock.lock();
    origin.forget_blocks();
    origin.close();
    return CUDA_SUCCESS;
  });
}

CUresult primary_released(CUdevice device) noexcept {
  const CUresult result = answer_without_pass([&] {
    // Without us, the program's last release would have closed the context. A client of the C API
    // may count on our reference instead.
    Pool* pool = started_pool(device);
    if (pool == nullptr || !has_only_native_clients(*pool)) return CUDA_SUCCESS;
    // Chunks go with the context, and another context can be given part of one at any moment.
    if (!pool->maps_pages() &&
        (has_blocks_that_outlive_primary(device) || !gpu::other_contexts().on(device).empty())) {
      return CUDA_SUCCESS;
    }
    if (runtime::suspend_errands(kLongestReset, kPatienceAtRelease) &&
        gpu::primary_may_close(device, kPatienceAtRelease, kLongestReset)) {
      const auto paused = pause_returning();
      runtime::rest_pager(device);
      if (pool->device().context()->release_if_last()) start_afresh(*pool);
      runtime::resume_pager(device);
    }
    runtime::resume_errands();
    return CUDA_SUCCESS;
  });
  gpu::primary_has_settled(device);
  return result;
}

CUresult primary_resetting(CUdevice device) noexcept {
  return answer_without_pass([&] {
    runtime::suspend_errands(kLongestReset);
    gpu::primary_may_close(device, kLongestReset, kLongestReset);
    const auto paused = pause_returning();
    runtime::rest_pager(device);
    keep_nothing_on(device);
    return CUDA_SUCCESS;
  });
}

CUresult primary_reset(CUdevice device) noexcept {
  const CUresult result = answer_without_pass([&] {
    const auto paused = pause_returning();
    if (Pool* pool = started_pool(device)) start_afresh(*pool);
    runtime::resume_pager(device);
    runtime::resume_errands();
    return CUDA_SUCCESS;
  });
  gpu::primary_has_settled(device);
  return result;
}

}  // namespace moorage::native
