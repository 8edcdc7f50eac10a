#pragma once

#include <array>
#include <set>

#include "memory/fit/block_index.hpp"
#include "memory/fit/range_heap.hpp"

namespace moorage::pool {

/// Small blocks have pages of their own. Among the large ones, a few that live long would cut the
/// addresses into pieces too short to use, and keep whole chunks from going back to the driver.
enum class SizeClass : std::uint8_t { large, small };

[[nodiscard]] constexpr SizeClass class_of(std::uint64_t size, std::uint64_t largest_small) {
  return static_cast<SizeClass>(size <= largest_small);
}
[[nodiscard]] constexpr SizeClass other_than(SizeClass one) {
  return one == SizeClass::large ? SizeClass::small : SizeClass::large;
}

/// A heap for each size class, and the index of the live blocks in both. Not thread-safe.
///
/// A block goes from live, through retired, to free. Its address stops being a block's at once.
class BlockMap {
 public:
  /// Makes a live block of a range that `choose(RangeHeap&)` takes. Null if it takes none.
  template <typename Choose>
  [[gnu::always_inline]] Range* add(SizeClass size_class, Choose choose) {
    Range* range = choose(heap_at(static_cast<std::size_t>(size_class)));
    if (range == nullptr) return nullptr;
    range->heap = static_cast<std::uint8_t>(size_class);
    index_.insert(range);
    return range;
  }

  /// The link that points to the live block that starts there, or to null.
  [[gnu::always_inline]] Range*& find(std::uint64_t address) { return index_.find(address); }
  /// The live block that holds the address, or null.
  [[nodiscard]] Range* find_around(std::uint64_t address);

  /// `link` comes from `find`, and is not null.
  [[gnu::always_inline]] Range* retire(Range*& link) {
    Range* range = index_.remove(link);
    range->state = Range::State::retired;
    return range;
  }

  /// Frees a retired range. `epoch` must be at least that of every earlier call.
  [[gnu::always_inline]] void release(Range* range, Epoch epoch) {
    if (index_.size() > kCrowded && range->size < kSmallestPage) [[unlikely]] {
      release_soon(range, epoch);
    } else {
      heap_at(range->heap).release(range, epoch);
    }
  }
  void release_as_of(Range* range, Epoch epoch) { heaps_[range->heap].release_as_of(range, epoch); }

  /// With every released range free in it.
  [[nodiscard]] RangeHeap& heap(SizeClass size_class);
  [[nodiscard]] std::size_t live_blocks() const { return index_.size(); }
  /// Apart from the last few small ranges to be released.
  [[nodiscard]] std::uint64_t free_bytes() const {
    return heaps_.front().free_bytes() + heaps_.back().free_bytes();
  }

 private:
  /// With more live blocks than this, a range's neighbours are seldom in the CPU's cache.
  static constexpr std::size_t kCrowded = 16'384;

  /// The empty assembly keeps the address in a register. Without it, g++ multiplies the index again
  /// for each member of the heap that it uses.
  [[gnu::always_inline]] RangeHeap& heap_at(std::size_t index) {
    RangeHeap* heap = &heaps_[index];
    asm("" : "+r"(heap));
    return *heap;
  }
  void release_soon(Range* range, Epoch epoch);

  BlockIndex index_;
  std::array<RangeHeap, 2> heaps_;
  /// Released, and waiting only for their neighbours to be fetched. The newest is first.
  std::array<Range*, 3> unmerged_{};
  /// Starts of blocks that `find_around` has walked past. Some may have been freed since.
  std::set<std::uint64_t> landmarks_;
};

}  // namespace moorage::pool
