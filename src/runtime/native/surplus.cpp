#include "runtime/native/surplus.hpp"

#include <algorithm>
#include <vector>

#include "memory/sharing/lender.hpp"
#include "runtime/native/answer.hpp"
#include "runtime/native/libraries.hpp"
#include "runtime/process/pools.hpp"

namespace moorage::native {
namespace {

/// Even an idle stream's mark waits for its slice of a GPU that another process is using.
constexpr std::chrono::milliseconds kPatience{25};

/// What an origin is to return. Sizes are in bytes.
struct Return {
  Origin* origin = nullptr;
  int device = 0;
  std::uint64_t surplus = 0;
  std::uint64_t kept = 0;  ///< The freed memory that it and the device's other origins may keep.
  std::chrono::milliseconds patience{};
};

/// Needs the mutex of `Origins`.
Return begin_return(Origin& origin, std::chrono::milliseconds patience) {
  Return plan{&origin, origin.source().device, origin.surplus(), 0, patience};
  for (const Origin& one : origins().all()) {
    if (one.source().device == plan.device) plan.kept += one.cached();
  }
  plan.kept = excess(plan.kept, plan.surplus);
  origin.begin_return();
  return plan;
}

void carry_out(const Return& plan) {
  const gpu::ContextPass pass;
  pool::Pool& pool = runtime::shared_pool(plan.device);
  const auto held = [&] { return pool.budget().taken(pages::Store::device); };
  const std::uint64_t before = held();
  std::uint64_t bytes = plan.surplus;
  if (pool.maps_pages()) {
    // Blocks are padded and share pages, so the pool's own figure is the better one, unless part of
    // it may be a library's cache.
    if (const std::optional<std::uint64_t> idle = pool.idle_bytes()) {
      const std::uint64_t spare = excess(*idle, plan.kept);
      bytes = has_only_native_clients(pool) ? spare : std::min(spare, bytes);
    }
    if (bytes > 0) pool.release(pool::Amount::up_to(bytes), pool::Wait::at_most(plan.patience));
  } else {
    pool.release(pool::Amount::up_to(bytes), pool::Wait::a_moment());
  }
  const std::uint64_t returned = excess(before, held());
  const bool has_more_later = returned < bytes && pool.delayed_bytes() > 0;
  const std::lock_guard lock{origins().mutex};
  plan.origin->end_return(returned, has_more_later);
}

/// As `peers::CacheGauge`. The driver keeps nothing that cuMemFree has freed.
std::uint64_t cache_in(pool::Pool& pool) {
  if (!has_only_native_clients(pool)) return peers::kMostBytes;
  std::uint64_t bytes = 0;
  const std::lock_guard lock{origins().mutex};
  for (const Origin& one : origins().all()) {
    if (one.source().device == pool.ordinal() && one.source().mempool != nullptr)
      bytes += one.cached();
  }
  return bytes;
}

[[gnu::constructor]] void offer_cache_gauge() { peers::cache_gauge = cache_in; }

}  // namespace

void return_surplus(Origin& origin) noexcept {
  if (!origin.has_surplus()) return;
  static_cast<void>(answer_without_pass([&] {
    std::unique_lock lock{origins().mutex};
    if (!origin.has_new_surplus()) return CUDA_SUCCESS;
    const Return plan = begin_return(origin, kPatience);
    lock.unlock();
    gpu::if_possible([&] { carry_out(plan); });
    return CUDA_SUCCESS;
  }));
}

CUresult synchronized() noexcept {
  if (std::ranges::none_of(origins().all(), &Origin::needs_look)) return CUDA_SUCCESS;
  return answer_without_pass([] {
    std::vector<Return> plans;
    std::unique_lock lock{origins().mutex};
    for (Origin& origin : origins().all()) {
      if (origin.has_new_surplus()) {
        plans.push_back(begin_return(origin, kPatience));
      } else if (origin.has_late_surplus()) {
        plans.push_back(begin_return(origin, {}));
      }
    }
    lock.unlock();
    for (const Return& plan : plans) gpu::if_possible([&] { carry_out(plan); });
    return CUDA_SUCCESS;
  });
}

}  // namespace moorage::native
