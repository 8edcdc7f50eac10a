#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "base/bytes.hpp"
#include "base/epoch.hpp"
#include "memory/fit/extent_set.hpp"
#include "memory/fit/huge_pages.hpp"

namespace moorage::pool {

/// Every page is a multiple of this, and aligned to it.
inline constexpr std::uint64_t kSmallestPage = 2_MiB;

/// A run of addresses, free or taken. One cache line, in host memory.
struct alignas(64) Range {
  enum class State : std::uint8_t { free, live, retired, boundary };

  std::uint64_t address;
  std::uint64_t size;
  Range* before;  ///< Neighbours by address. A span ends in boundaries, so neither is ever null.
  Range* after;
  Range* next;      ///< In its bin if free; in its BlockIndex bucket if live.
  Range* previous;  ///< In its bin.
  union {
    Epoch epoch;              ///< If free: the newest epoch in which a part of it was freed.
    std::uint64_t requested;  ///< Otherwise: the bytes asked for.
  };
  union {
    std::uint16_t bin;      ///< If free.
    std::uint16_t tenancy;  ///< Otherwise: left to whoever has taken the range.
  };
  State state;
  // The heap leaves the rest to whoever has taken the range.
  std::uint8_t heap;
  std::uint8_t account;
  std::uint8_t cares;  ///< Bits, such as the reasons that keep its free off the common path.
  std::uint16_t tag;

  [[nodiscard]] Extent extent() const { return {address, address + size}; }
};

struct FreePages {
  Extent extent;
  Epoch epoch = Epoch::none;  ///< The newest in which a part of them was freed.
};

/// Constant-time fitting in spans of addresses, by two-level segregated lists. It knows nothing of
/// drivers or streams, and never touches the addresses. Not thread-safe.
///
/// Sizes within 1/64 of each other share a bin. `take` looks only at the first range of the
/// request's own bin before it turns to the next larger bin that has any, however much larger.
class RangeHeap {
 public:
  static constexpr std::uint64_t kUnit = 512;
  static constexpr std::uint64_t kMaxSize = std::uint64_t{1} << 47;

  /// `size` is a multiple of kUnit, up to kMaxSize. Null if no range is sure to fit.
  [[gnu::always_inline]] Range* take(std::uint64_t size) {
    const unsigned bin = bin_of(size);
    Range* range = bins_[bin];
    if (range == nullptr || range->size < size) {
      range = first_above(bin);
      if (range == nullptr) return nullptr;
    }
    return take_front(range, size);
  }

  /// Also looks at up to `tries` ranges that are too close in size for `take` to judge.
  Range* take_searching(std::uint64_t size, std::size_t tries);
  /// Whether `take_searching` could find a range.
  [[nodiscard]] bool has_room(std::uint64_t size) const {
    const Range* range = bins_[bin_of(size)];
    while (range != nullptr && range->size < size) range = range->next;
    return range != nullptr || first_above(bin_of(size)) != nullptr;
  }
  /// Null unless all of `extent` is free. Linear in the number of ranges in its span.
  Range* take_exactly(Extent extent);

  /// `epoch` must be at least that of every earlier call.
  [[gnu::always_inline]] void release(Range* range, Epoch epoch) {
    std::uint64_t size = range->size;
    free_bytes_ += size;
    if (Range* before = range->before; before->state == Range::State::free) {
      unlist(before);
      range->address = before->address;
      size += before->size;
      drop(before);
    }
    if (Range* after = range->after; after->state == Range::State::free) {
      unlist(after);
      size += after->size;
      drop(after);
    }
    range->state = Range::State::free;
    range->epoch = epoch;
    range->size = size;
    list(range);
  }

  /// As `release`, for any epoch.
  void release_as_of(Range* range, Epoch epoch);

  /// Shortens a taken range to `size`. Gives the rest, which is taken in the same way, or null.
  Range* cut(Range* taken, std::uint64_t size);

  /// Adds free addresses, joined to the spans that they touch where allowed.
  void add(FreePages pages, bool join_before = true, bool join_after = true);
  /// Removes and returns the whole pages in free ranges whose epoch is at most `epoch`.
  std::vector<FreePages> remove_pages(std::uint64_t page_bytes, Epoch epoch);
  /// Removes and returns the free multiples of kSmallestPage within `bounds`.
  std::vector<FreePages> remove_parts(const ExtentSet& bounds);
  /// Removes the first whole page of the shortest free range that has one.
  std::optional<FreePages> remove_one_page(std::uint64_t page_bytes);

  /// The whole pages in free ranges.
  [[nodiscard]] std::vector<FreePages> free_pages(std::uint64_t page_bytes) const;
  /// The first range of the span that holds `address`, or null.
  [[nodiscard]] Range* start_of_span(std::uint64_t address) const;
  /// The free ranges at the ends of spans: those that added pages could lengthen.
  [[nodiscard]] std::vector<Extent> free_edges() const;
  [[nodiscard]] std::vector<Extent> spans() const;
  [[nodiscard]] std::uint64_t free_bytes() const { return free_bytes_; }
  [[nodiscard]] std::uint64_t span_bytes() const { return span_bytes_; }

  /// Calls `visit(const Range&)` in order of address.
  template <typename Visit>
  void for_each(Visit visit) const {
    for (const auto& [start, span] : spans_) {
      for (const Range* range = span.head->after; range != span.tail; range = range->after) {
        visit(*range);
      }
    }
  }

 private:
  static constexpr unsigned kLevels = 34;

  struct Span {
    Range* head;  ///< Boundaries of size zero.
    Range* tail;
  };

  /// Sizes up to 128 units have a bin each; each later power of two has 64.
  static unsigned bin_of(std::uint64_t size) {
    const std::uint64_t units = size / kUnit;
    const auto shift = static_cast<unsigned>(57 - std::countl_zero(units | 64));
    return (shift << 6) + static_cast<unsigned>(units >> shift);
  }

  [[nodiscard]] Range* first_above(unsigned bin) const {
    unsigned level = bin >> 6;
    std::uint64_t filled = filled_bins_[level] & (~std::uint64_t{1} << (bin & 63));
    if (filled == 0) {
      const std::uint64_t levels = filled_levels_ & (~std::uint64_t{1} << level);
      if (levels == 0) return nullptr;
      level = static_cast<unsigned>(std::countr_zero(levels));
      filled = filled_bins_[level];
    }
    return bins_[(level << 6) + static_cast<unsigned>(std::countr_zero(filled))];
  }

  [[gnu::always_inline]] void list(Range* range) {
    const unsigned bin = bin_of(range->size);
    Range* first = bins_[bin];
    range->bin = static_cast<std::uint16_t>(bin);
    range->previous = nullptr;
    range->next = first;
    if (first != nullptr) first->previous = range;
    bins_[bin] = range;
    filled_bins_[bin >> 6] |= std::uint64_t{1} << (bin & 63);
    filled_levels_ |= std::uint64_t{1} << (bin >> 6);
  }

  [[gnu::always_inline]] void unlist(Range* range) {
    Range* next = range->next;
    if (next != nullptr) next->previous = range->previous;
    if (range->previous != nullptr) {
      range->previous->next = next;
      return;
    }
    // Without branches: whether a bin or a level empties is too random to predict.
    const unsigned bin = range->bin;
    bins_[bin] = next;
    filled_bins_[bin >> 6] &= ~(std::uint64_t{next == nullptr} << (bin & 63));
    filled_levels_ &= ~(std::uint64_t{filled_bins_[bin >> 6] == 0} << (bin >> 6));
  }

  [[gnu::always_inline]] Range* take_front(Range* range, std::uint64_t size) {
    if (range->size > size) {
      Range* rest = insert_after(range, range->address + size, range->size - size);
      rest->state = Range::State::free;
      rest->epoch = range->epoch;
      range->size = size;
      // Unlisted first, the range is still at the head of its bin, so that branch is predictable.
      unlist(range);
      list(rest);
    } else {
      unlist(range);
    }
    range->state = Range::State::live;
    free_bytes_ -= size;
    return range;
  }

  [[gnu::always_inline]] Range* insert_after(Range* before, std::uint64_t address,
                                             std::uint64_t size) {
    Range* range = new_range();
    range->address = address;
    range->size = size;
    range->before = before;
    range->after = before->after;
    before->after->before = range;
    before->after = range;
    return range;
  }

  Range* new_range() {
    if (spare_ == nullptr) [[unlikely]] {
      add_spares();
    }
    Range* range = spare_;
    spare_ = range->next;
    return range;
  }

  void recycle(Range* range) {
    range->next = spare_;
    spare_ = range;
  }

  void drop(Range* range) {
    range->before->after = range->after;
    range->after->before = range->before;
    recycle(range);
  }

  void add_spares();
  Range* new_boundary(std::uint64_t address);
  Range* take_inside(Range* range, Extent extent);
  FreePages remove(Range* free_range, Extent extent);
  [[nodiscard]] std::vector<Range*> ranges_with_pages(std::uint64_t page_bytes) const;

  std::uint64_t filled_levels_ = 0;
  std::uint64_t free_bytes_ = 0;
  Range* spare_ = nullptr;
  std::array<std::uint64_t, kLevels> filled_bins_{};
  std::array<Range*, std::size_t{kLevels} * 64> bins_{};
  std::uint64_t span_bytes_ = 0;
  std::map<std::uint64_t, Span> spans_;  ///< By first address.
  std::vector<HugeVector<Range>> slabs_;
};

}  // namespace moorage::pool
