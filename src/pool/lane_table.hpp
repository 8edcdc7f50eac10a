#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <map>

#include "pool/lane.hpp"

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
/// Only `held`, `by_id` and `drain_backlogs` may be called without the pool's mutex.
class LaneTable {
 public:
  LaneTable(Pool& pool, Ledger& ledger);

  [[nodiscard]] Lane* held(CUstream stream) const {
    return stream == nullptr ? legacy_ : by_handle_.find(reinterpret_cast<std::uint64_t>(stream));
  }
  [[nodiscard]] Lane* by_id(std::uint64_t stream_id) const { return by_id_.find(stream_id); }

  /// As `held`, but certain.
  [[nodiscard]] Lane* find_held(CUstream stream);
  Lane& get(const LaneKey& key, CUstream stream, const ArenaIsOpen& arena_is_open = {});
  /// Sets who holds the stream of `lane`, which is outside any arena, there and in its spill lane.
  void set_holders(Lane& lane, std::uint32_t holders);

  /// Call with no lane locked.
  void drain_backlogs() const {
    if (!backlogs_in_use.load(std::memory_order_relaxed)) return;
    for (Lane* lane = newest_.load(); lane != nullptr; lane = lane->older) {
      static_cast<void>(lane->lock_settled());
    }
  }
  /// Set before any lane's backlog is first used.
  std::atomic<bool> backlogs_in_use{false};

  [[nodiscard]] std::deque<Lane>& all() { return lanes_; }

 private:
  Lane& vacant(const LaneKey& key);

  Pool& pool_;
  Ledger& ledger_;
  std::deque<Lane> lanes_;
  std::map<LaneKey, Lane*> by_key_;
  Lane* legacy_ = nullptr;
  std::atomic<Lane*> newest_{nullptr};
  LaneCache by_handle_;
  LaneCache by_id_;
};

}  // namespace moorage::pool
