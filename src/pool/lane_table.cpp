#include "pool/lane_table.hpp"

#include <mutex>

namespace moorage::pool {

void LaneCache::remember(std::uint64_t key, Lane& lane) {
  auto& slots = sets_[set_of(key)].slots;
  Slot* chosen = &slots[next_victim_++ % slots.size()];
  for (Slot& slot : slots) {
    if (slot.key.load() == key || slot.lane.load() == nullptr) {
      chosen = &slot;
      break;
    }
  }
  chosen->lane.store(&lane);
  chosen->key.store(key);
}

LaneTable::LaneTable(Pool& pool, Ledger& ledger) : pool_{pool}, ledger_{ledger} {
  legacy_ = &get({}, nullptr);
  legacy_->holders = UINT32_MAX;
}

Lane* LaneTable::find_held(CUstream stream) {
  for (Lane& lane : lanes_) {
    if (lane.holders != 0 && lane.stream == stream && !lane.key.spill) return &lane;
  }
  return nullptr;
}

Lane& LaneTable::get(const LaneKey& key, CUstream stream, const ArenaIsOpen& arena_is_open) {
  auto entry = by_key_.find(key);
  if (entry == by_key_.end()) {
    const auto main = by_key_.find({.stream_id = key.stream_id});
    const bool shares_holders = key.arena == 0 && main != by_key_.end();
    const std::uint32_t holders = shares_holders ? main->second->holders : 0;
    Lane& lane = vacant(key);
    const std::lock_guard lock{lane.lock};
    lane.key = key;
    lane.stream = stream;
    lane.holders = holders;
    lane.arena_is_open = arena_is_open;
    lane.fence_epoch = 0;
    lane.has_lent = lane.missed_what_it_lent = false;
    entry = by_key_.emplace(key, &lane).first;
  }
  Lane& lane = *entry->second;
  if (key.arena == 0 && !key.spill) {
    by_id_.remember(key.stream_id, lane);
    if (lane.holders != 0) by_handle_.remember(reinterpret_cast<std::uint64_t>(lane.stream), lane);
  }
  return lane;
}

/// A lane that has no pages and that nobody holds, so that short-lived streams leave none behind.
Lane& LaneTable::vacant(const LaneKey& key) {
  for (Lane& lane : lanes_) {
    const std::lock_guard lock{lane.lock};
    // A request that spills still refers to its stream's main lane.
    if (lane.holders == 0 && lane.heap.span_bytes() == 0 && lane.key.stream_id != key.stream_id) {
      by_key_.erase(lane.key);
      return lane;
    }
  }
  Lane& lane = lanes_.emplace_back(pool_);
  ledger_.enrol(lane.usage);
  lane.older = newest_.load();
  newest_.store(&lane);
  return lane;
}

void LaneTable::set_holders(Lane& lane, std::uint32_t holders) {
  for (const bool spill : {false, true}) {
    const auto entry = by_key_.find({.stream_id = lane.key.stream_id, .spill = spill});
    if (entry == by_key_.end()) continue;
    const std::lock_guard lock{entry->second->lock};
    entry->second->holders = holders;
  }
  if (holders != 0) by_handle_.remember(reinterpret_cast<std::uint64_t>(lane.stream), lane);
}

}  // namespace moorage::pool
