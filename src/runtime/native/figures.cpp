#include "runtime/native/figures.hpp"

#include <algorithm>

#include "memory/sharing/neighbours.hpp"
#include "memory/sharing/own_card.hpp"
#include "records/process.hpp"
#include "runtime/native/answer.hpp"
#include "runtime/native/contexts.hpp"
#include "runtime/native/libraries.hpp"
#include "runtime/native/origins.hpp"
#include "runtime/process/pools.hpp"

namespace moorage::native {
namespace {

/// JAX reports no cache, so what it has freed is free.
std::uint64_t kept_by_mempools(const pool::Pool& pool) {
  if (!runtime::is_shared(pool)) return 0;
  std::uint64_t bytes = 0;
  const std::lock_guard lock{origins().mutex};
  for (const Origin& origin : origins().all()) {
    const Origin::Source& source = origin.source();
    if (origin.is_open() && source.mempool != nullptr && source.device == pool.ordinal() &&
        !source.is_for_xla) {
      bytes += excess(origin.reserved(), origin.used());
    }
  }
  return bytes;
}

/// What the pool has given up to other programs, and may have again.
std::uint64_t promised_to(const pool::Pool& pool) {
  return runtime::is_shared(pool) ? peers::own_card(pool.ordinal()).loans().promised() : 0;
}

/// Under --gpu-size a cache is the program's, whether or not the pool still has pages for it.
/// Otherwise a sleep would move the figures.
pool::Caches::Supply supply_of(pool::Pool& pool) {
  pool::Caches::Supply supply{.in_mempools = kept_by_mempools(pool), .stock = UINT64_MAX};
  if (!pool.has_started()) return supply;
  if (pool.gpu_size()) {
    supply.unused = pool.left_of_gpu_size();
    return supply;
  }
  const moorage_stats now = pool.stats();
  // Not the host's pages: after a sleep they are as many again, and no block can have them.
  supply.unused = excess(now.held_bytes + promised_to(pool), now.live_bytes);
  supply.stock = std::min(pool.initial_size(), now.limit_bytes);
  return supply;
}

/// What the pool could take from the driver.
std::uint64_t room_of(pool::Pool& pool) {
  const gpu::Device::Scope scope = pool.enter();
  return pool.budget().room(pages::Store::device, pool.table().page_bytes());
}

}  // namespace

MemoryInfo memory_info(pool::Pool& pool) {
  const std::uint64_t card = pool.device().total_bytes();
  const pool::Caches::Supply supply = supply_of(pool);
  const pool::Caches::Shares caches = pool.caches().divide(supply);
  if (const std::optional<std::uint64_t> size = pool.gpu_size()) {
    return {excess(supply.unused, caches.of_unused + caches.untaken), *size};
  }
  const std::uint64_t available = pool.available();
  std::uint64_t free = available + (runtime::is_shared(pool) ? peers::on_offer_to(pool) : 0);
  if (caches.of_unused > 0) {
    const std::uint64_t reusable =
        std::min(excess(available, room_of(pool)) + promised_to(pool), supply.unused);
    // The caches first get what was not free anyway, such as the ends of pages.
    free = excess(free, excess(reusable, excess(supply.unused, caches.of_unused)));
  }
  return {excess(free, caches.untaken), card};
}

std::uint64_t cached_bytes(const pool::Client& client) {
  return client.pool->caches().divide(supply_of(*client.pool)).by_account[client.account];
}

CUresult get_info(std::size_t* free, std::size_t* total) noexcept {
  return answer([&] {
    const std::optional<int> device = gpu::device_of(nullptr);
    if (!device || is_current_context_gone()) return kNotServed;
    pool::Pool* pool =
        serves_all() ? &runtime::shared_pool(*device) : runtime::find_shared_pool(*device);
    if (pool == nullptr) return kNotServed;
    std::size_t driver_free = 0;
    std::size_t capacity = 0;
    const CUresult result = cuda().cuMemGetInfo(free != nullptr ? &driver_free : nullptr,
                                                total != nullptr ? total : &capacity);
    if (result != CUDA_SUCCESS) return result;
    if (total != nullptr) capacity = *total;
    // Starting the pool would fix its settings, which a worker may be about to choose by this
    // figure. A wrapped process's pool must start, to learn which GPU's settings are its own.
    std::optional<std::uint64_t> early;
    if (!serves_all() && !pool->has_started()) {
      early = pool->available_at_start(driver_free, peers::spare_on(*device), capacity);
    }
    const MemoryInfo info = early ? MemoryInfo{*early, capacity} : memory_info(*pool);
    if (free != nullptr) *free = info.free;
    if (total != nullptr && !early && pool->gpu_size()) *total = info.total;
    return result;
  });
}

CUresult get_use(const char* uuid, std::uint64_t* bytes) noexcept {
  return answer([&] {
    for (pool::Pool* pool : runtime::shared_pools()) {
      if (!pool->has_started() || !pool->gpu_size()) continue;
      if (!status::same_device("GPU-" + pool->device().uuid(), uuid)) continue;
      const MemoryInfo info = memory_info(*pool);
      *bytes = info.total - info.free;
      return CUDA_SUCCESS;
    }
    return kNotServed;
  });
}

}  // namespace moorage::native
