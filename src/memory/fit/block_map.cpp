#include "memory/fit/block_map.hpp"

#include <utility>

namespace moorage::pool {
namespace {

/// A search leaves a landmark this often, so that the next one nearby is short.
constexpr unsigned kBlocksPerLandmark = 16;

}  // namespace

/// Merging reads a range's neighbours and then writes to theirs in the bins. Fetching each a free
/// ahead overlaps those cache misses with the caller's work.
void BlockMap::release_soon(Range* range, Epoch epoch) {
  range->epoch = epoch;
  __builtin_prefetch(range->before, 1);
  __builtin_prefetch(range->after, 1);
  if (const Range* earlier = unmerged_.front()) {
    for (const Range* neighbour : {earlier->before, earlier->after}) {
      if (neighbour->state != Range::State::free) continue;
      __builtin_prefetch(neighbour->next, 1);
      __builtin_prefetch(neighbour->previous, 1);
    }
  }
  for (Range*& slot : unmerged_) std::swap(slot, range);
  if (range != nullptr) release_as_of(range, range->epoch);
}

RangeHeap& BlockMap::heap(SizeClass size_class) {
  for (Range*& slot : unmerged_) {
    if (Range* range = std::exchange(slot, nullptr)) release_as_of(range, range->epoch);
  }
  return heaps_[static_cast<std::size_t>(size_class)];
}

Range* BlockMap::find_around(std::uint64_t address) {
  if (Range* exact = find(address)) return exact;
  Range* range = heaps_.front().start_of_span(address);
  if (range == nullptr) range = heaps_.back().start_of_span(address);
  if (range == nullptr) return nullptr;

  if (landmarks_.size() > live_blocks()) landmarks_.clear();
  for (auto after = landmarks_.upper_bound(address);
       after != landmarks_.begin() && *std::prev(after) > range->address;) {
    if (Range* nearest = find(*std::prev(after))) {
      range = nearest;
    } else {
      landmarks_.erase(std::prev(after));
    }
  }
  for (unsigned passed = 0; range->extent().end <= address; range = range->after) {
    if (range->state == Range::State::live && ++passed % kBlocksPerLandmark == 0) {
      landmarks_.insert(range->address);
    }
  }
  return range->state == Range::State::live ? range : nullptr;
}

}  // namespace moorage::pool
