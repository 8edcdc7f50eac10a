#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <ranges>

#include "driver/gpu/other_contexts.hpp"
#include "memory/pool/order/lane.hpp"

namespace moorage::pool {

/// Remembers lanes by a 64-bit key, for readers that take no lock. An answer is only a hint: check
/// it under the lane's lock.
class LaneCache {
 public:
  [[nodiscard]] Lane* find(std::uint64_t key) const {
    for (const Slot& slot : sets_[set_of(key)].slots) {
      if (slot.key.load(std::memory_order_relaxed) == key) {
        return slot.lane.load(std::memory_order_acquire);
      }
    }
    return nullptr;
  }

  /// One writer at a time.
  void remember(std::uint64_t key, Lane& lane);

 private:
  struct Slot {
    std::atomic<std::uint64_t> key{0};
    std::atomic<Lane*> lane{nullptr};
  };
  struct alignas(64) Set {
    std::array<Slot, 4> slots;
  };

  static std::size_t set_of(std::uint64_t key) { return (key * 0x9E3779B97F4A7C15U) >> 56; }

  std::array<Set, 256> sets_;
  unsigned next_victim_ = 0;
};

/// All lanes of a pool. They are recycled but never freed, so a stale pointer is safe to lock.
/// All but the first three calls need the pool's mutex.
class LaneTable {
 public:
  /// Up to this many, a lane for each stream costs little.
  static constexpr std::size_t kFewLanes = 8;

  /// Probably the lane of a stream that some client holds. Everyone holds the legacy stream, for as
  /// long as its handle names only one.
  [[nodiscard]] Lane* guess_held(gpu::Stream stream) const {
    if (stream != nullptr) return by_handle_.find(reinterpret_cast<std::uint64_t>(stream));
    return gpu::OtherContexts::exist() ? nullptr : legacy_.load(std::memory_order_acquire);
  }
  /// Probably the device lane of a kind that is outside any arena.
  [[nodiscard]] Lane* guess(const LaneKind& kind) const { return by_kind_.find(hash_of(kind)); }
  /// Whether lanes are likely to pass from stream to stream.
  [[nodiscard]] bool is_crowded() const { return is_crowded_; }

  /// `enrol` is told of each lane that is made. Until `open`, no lane can be found.
  LaneTable(Pool& pool, std::function<void(Lane&)> enrol);
  void open(std::uint64_t largest_small);
  /// Takes all pages out of the directory, before their addresses can go to another pool.
  void forget_pages() const;

  [[nodiscard]] Lane* find(const LaneKey& key) const;
  /// A stream that is known to exist. It need not have a lane.
  struct Held {
    LaneKind kind;
    std::uint32_t holders = 0;  ///< As for `Lane::set_holders`.
  };
  /// With no holders if there are none.
  [[nodiscard]] Held held(gpu::Stream stream) const;
  /// `stream` is the lane's, as the caller names it.
  Lane& get(const LaneKey& key, gpu::Stream stream, std::shared_ptr<const Arena> arena);
  /// Makes `lane` that of `key`, which must have no pages. False if `Lane::pass_to` refuses.
  [[nodiscard]] bool pass_on(Lane& lane, const LaneKey& key, gpu::Stream stream, Progress finished);
  void set_held(gpu::Stream stream, const Held& held);
  /// From every stream but the legacy one.
  void drop_holders(std::uint32_t bits);
  /// Makes spares of the lanes that have no pages, that nobody holds and that are in no open arena.
  void recycle_empty(const Lane* except);

  [[nodiscard]] std::vector<RangeView> live_ranges() const;
  [[nodiscard]] auto in_use() const { return std::views::values(by_key_); }
  [[nodiscard]] auto held_streams() const { return std::views::keys(held_); }

 private:
  static std::uint64_t hash_of(const LaneKind& kind);

  std::atomic<Lane*> legacy_{nullptr};
  std::atomic<bool> is_crowded_{false};
  LaneCache by_handle_;
  LaneCache by_kind_;
  Pool& pool_;
  std::function<void(Lane&)> enrol_;
  std::uint64_t largest_small_ = 0;
  std::deque<Lane> lanes_;
  std::vector<Lane*> spares_;
  std::map<LaneKey, Lane*> by_key_;
  std::map<gpu::Stream, Held> held_;
  std::uint64_t tenancies_ = 0;
};

}  // namespace moorage::pool
