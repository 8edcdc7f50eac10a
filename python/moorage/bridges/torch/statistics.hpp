#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <thread>

#include "pool_access.hpp"

namespace moorage::torch_bridge {

/// PyTorch's statistics for one device. "Allocated" counts PyTorch's own blocks. "Reserved" adds
/// the unused memory that the pool counts as PyTorch's cache, and not as free. Both include what
/// PyTorch's native allocator has.
class Statistics {
 public:
  /// PyTorch's line between its small and large pools.
  static constexpr std::size_t kLargestSmall = 1 << 20;

  struct Totals {
    std::size_t allocated;
    std::size_t reserved;
  };

  explicit Statistics(moorage_client* client) : client_{client} {
    check(moorage_client_report_cache(client, MOORAGE_CACHE_PAGES, 0));
  }

  Totals allocated(std::size_t bytes, std::size_t requested) {
    const std::lock_guard lock{mutex_};
    for (const std::size_t kind : {kAll, bytes <= kLargestSmall ? kSmall : kLarge}) {
      stats_.allocation[kind].increase(1);
      stats_.allocated_bytes[kind].increase(bytes);
      stats_.requested_bytes[kind].increase(requested);
    }
    return totals();
  }

  Totals freed(std::size_t bytes, std::size_t requested) {
    const std::lock_guard lock{mutex_};
    for (const std::size_t kind : {kAll, bytes <= kLargestSmall ? kSmall : kLarge}) {
      stats_.allocation[kind].decrease(1);
      stats_.allocated_bytes[kind].decrease(bytes);
      stats_.requested_bytes[kind].decrease(requested);
    }
    return totals();
  }

  void failed() {
    const std::lock_guard lock{mutex_};
    ++stats_.num_alloc_retries;
    ++stats_.num_ooms;
  }

  /// Takes in the native allocator's figures. Call it after each change, so that peaks are those of
  /// the sum.
  void absorb(caching::DeviceStats native) {
    const std::lock_guard lock{mutex_};
    for (const auto family : kFamilies) {
      for (const std::size_t kind : {kAll, kSmall, kLarge}) {
        Stat& sum = (stats_.*family)[kind];
        move_to(sum,
                sum.current + (native.*family)[kind].current - (native_.*family)[kind].current);
      }
    }
    std::swap(native_, native);
  }

  /// Brings the reserved figures up to date. Call it wherever the pool may have grown or shrunk.
  Totals sample(moorage_pool* pool) {
    const moorage_stats now = stats_of(pool);
    std::uint64_t cached = 0;
    check(moorage_client_cached(client_, &cached));
    const std::lock_guard lock{mutex_};
    const auto in_pool = [&](std::size_t kind) {
      return stats_.allocated_bytes[kind].current - native_.allocated_bytes[kind].current;
    };
    const std::int64_t reserved = in_pool(kAll) + static_cast<std::int64_t>(cached);
    const std::int64_t small = in_pool(kSmall);
    const auto page = std::max<std::int64_t>(1, static_cast<std::int64_t>(now.page_bytes));
    for (const auto& [kind, bytes] : {std::pair{kAll, reserved}, std::pair{kSmall, small},
                                      std::pair{kLarge, reserved - small}}) {
      move_to(stats_.reserved_bytes[kind], bytes + native_.reserved_bytes[kind].current);
      move_to(stats_.segment[kind], (bytes + page - 1) / page + native_.segment[kind].current);
      std::int64_t& peak = stats_.reserved_bytes[kind].peak;
      peak = std::max(peak, stats_.allocated_bytes[kind].peak);
    }
    return totals();
  }

  caching::DeviceStats report(moorage_pool* pool) {
    sample(pool);
    const moorage_stats now = stats_of(pool);
    const std::lock_guard lock{mutex_};
    caching::DeviceStats result = native_;  // It alone has split and oversize blocks.
    for (const auto family : kFamilies) result.*family = stats_.*family;
    result.num_alloc_retries += stats_.num_alloc_retries;
    result.num_ooms += stats_.num_ooms;
    result.active = stats_.allocation;
    result.active_bytes = stats_.allocated_bytes;
    result.num_device_alloc += static_cast<std::int64_t>(now.driver_takes - at_reset_.driver_takes);
    result.num_device_free +=
        static_cast<std::int64_t>(now.driver_returns - at_reset_.driver_returns);
    result.num_sync_all_streams += static_cast<std::int64_t>(now.waits - at_reset_.waits);
    result.max_split_size = -1;
    return result;
  }

  void reset_peaks(moorage_pool* pool) {
    sample(pool);
    const std::lock_guard lock{mutex_};
    for_each_stat([](Stat& stat) { stat.reset_peak(); });
  }

  void reset_accumulated(moorage_pool* pool) {
    sample(pool);
    const moorage_stats now = stats_of(pool);
    const std::lock_guard lock{mutex_};
    for_each_stat([](Stat& stat) { stat.reset_accumulated(); });
    stats_.num_alloc_retries = stats_.num_ooms = 0;
    at_reset_ = now;
  }

  std::size_t allocated_bytes() {
    const std::lock_guard lock{mutex_};
    return totals().allocated;
  }

 private:
  using Figures = caching::DeviceStats;
  static constexpr std::array kFamilies{&Figures::allocation, &Figures::allocated_bytes,
                                        &Figures::requested_bytes, &Figures::reserved_bytes,
                                        &Figures::segment};
  using Stat = c10::CachingAllocator::Stat;
  using Kind = c10::CachingAllocator::StatType;
  static constexpr auto kAll = static_cast<std::size_t>(Kind::AGGREGATE);
  static constexpr auto kSmall = static_cast<std::size_t>(Kind::SMALL_POOL);
  static constexpr auto kLarge = static_cast<std::size_t>(Kind::LARGE_POOL);

  static void move_to(Stat& stat, std::int64_t value) {
    if (value >= stat.current) {
      stat.increase(static_cast<std::size_t>(value - stat.current));
    } else {
      stat.decrease(static_cast<std::size_t>(stat.current - value));
    }
  }

  [[nodiscard]] Totals totals() const {
    return {static_cast<std::size_t>(stats_.allocated_bytes[kAll].current),
            static_cast<std::size_t>(stats_.reserved_bytes[kAll].current)};
  }

  template <typename Change>
  void for_each_stat(Change change) {
    for (const auto family : kFamilies) {
      for (Stat& stat : stats_.*family) change(stat);
    }
  }

  /// Every tensor takes it twice, and only for arithmetic. A std::mutex costs twice as much.
  class BriefLock {
   public:
    void lock() {
      while (taken_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
    }
    void unlock() { taken_.store(false, std::memory_order_release); }

   private:
    std::atomic<bool> taken_{false};
  };

  moorage_client* client_;
  BriefLock mutex_;
  caching::DeviceStats stats_;
  caching::DeviceStats native_;  ///< As last absorbed.
  moorage_stats at_reset_{};
};

}  // namespace moorage::torch_bridge
