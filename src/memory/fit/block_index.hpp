#pragma once

#include <cstdint>
#include <utility>

#include "memory/fit/range_heap.hpp"

namespace moorage::pool {

/// Finds a live range by its address: a hash table chained through the ranges themselves.
class BlockIndex {
 public:
  [[gnu::always_inline]] void insert(Range* range) {
    if (++count_ > limit_) [[unlikely]] {
      grow();
    }
    link(range);
  }

  /// The link that points to the range, or to null if there is none.
  [[gnu::always_inline]] Range*& find(std::uint64_t address) {
    Range** slot = &bucket(address);
    while (*slot != nullptr && (*slot)->address != address) slot = &(*slot)->next;
    return *slot;
  }

  /// `slot` comes from `find`, and is not null.
  Range* remove(Range*& slot) {
    --count_;
    return std::exchange(slot, slot->next);
  }

  [[nodiscard]] std::size_t size() const { return count_; }

 private:
  Range*& bucket(std::uint64_t address) {
    // Fibonacci hashing spreads the equal strides that allocators produce.
    return buckets_[(address / RangeHeap::kUnit * 0x9E3779B97F4A7C15U) >> shift_];
  }

  void link(Range* range) { range->next = std::exchange(bucket(range->address), range); }

  [[gnu::noinline]] void grow() {
    const HugeVector<Range*> old = std::exchange(buckets_, HugeVector<Range*>(buckets_.size() * 2));
    --shift_;
    limit_ *= 2;
    for (Range* range : old) {
      while (range != nullptr) link(std::exchange(range, +range->next));
    }
  }

  HugeVector<Range*> buckets_ = HugeVector<Range*>(256);
  unsigned shift_ = 64 - 8;
  std::size_t count_ = 0;
  std::size_t limit_ = 64;  ///< A quarter full: nearly every search ends at its first range.
};

}  // namespace moorage::pool
