#include "memory/fit/range_heap.hpp"

#include <algorithm>
#include <ranges>

namespace moorage::pool {
namespace {

Extent whole_pages(const Range& range, std::uint64_t page_bytes) {
  return {round_up(range.address, page_bytes), round_down(range.address + range.size, page_bytes)};
}

}  // namespace

Range* RangeHeap::take_searching(std::uint64_t size, std::size_t tries) {
  for (Range* range = bins_[bin_of(size)]; range != nullptr && tries-- > 0; range = range->next) {
    if (range->size >= size) return take_front(range, size);
  }
  return take(size);
}

Range* RangeHeap::start_of_span(std::uint64_t address) const {
  const auto after = spans_.upper_bound(address);
  if (after == spans_.begin()) return nullptr;
  const auto [head, tail] = std::prev(after)->second;
  return address < tail->address ? head->after : nullptr;
}

Range* RangeHeap::take_exactly(Extent extent) {
  Range* range = start_of_span(extent.start);
  if (range == nullptr) return nullptr;
  while (range->extent().end <= extent.start) range = range->after;
  const bool fits = range->state == Range::State::free && extent.end <= range->extent().end;
  return fits ? take_inside(range, extent) : nullptr;
}

Range* RangeHeap::take_inside(Range* range, Extent extent) {
  if (extent.start > range->address) {
    Range* rest = insert_after(range, extent.start, range->extent().end - extent.start);
    rest->state = Range::State::free;
    rest->epoch = range->epoch;
    list(rest);
    unlist(range);
    range->size -= rest->size;
    list(range);
    range = rest;
  }
  return take_front(range, extent.size());
}

Range* RangeHeap::cut(Range* taken, std::uint64_t size) {
  if (taken->size == size) return nullptr;
  Range* rest = insert_after(taken, taken->address + size, taken->size - size);
  taken->size = size;
  rest->requested = rest->size;
  rest->tenancy = taken->tenancy;
  rest->state = taken->state;
  rest->heap = taken->heap;
  rest->account = taken->account;
  rest->cares = taken->cares;
  rest->tag = taken->tag;
  return rest;
}

void RangeHeap::add(FreePages pages, bool join_before, bool join_after) {
  const Extent extent = pages.extent;
  const auto after = spans_.lower_bound(extent.start);
  auto own = after == spans_.begin() ? spans_.end() : std::prev(after);
  if (!join_before || own == spans_.end() || own->second.tail->address != extent.start) {
    const Span empty{new_boundary(extent.start), new_boundary(extent.start)};
    empty.head->after = empty.tail;
    empty.tail->before = empty.head;
    own = spans_.emplace(extent.start, empty).first;
  }
  Range*& tail = own->second.tail;
  Range* range = insert_after(tail->before, extent.start, extent.size());
  tail->address = extent.end;
  if (join_after && after != spans_.end() && after->first == extent.end) {
    range->after = after->second.head->after;
    range->after->before = range;
    recycle(tail);
    recycle(after->second.head);
    tail = after->second.tail;
    spans_.erase(after);
  }

  span_bytes_ += extent.size();
  release_as_of(range, pages.epoch);
}

void RangeHeap::release_as_of(Range* range, Epoch epoch) {
  for (const Range* neighbour : {range->before, range->after}) {
    if (neighbour->state == Range::State::free) epoch = std::max(epoch, neighbour->epoch);
  }
  release(range, epoch);
}

std::vector<FreePages> RangeHeap::remove_pages(std::uint64_t page_bytes, Epoch epoch) {
  std::vector<FreePages> removed;
  for (Range* range : ranges_with_pages(page_bytes)) {
    if (range->epoch <= epoch) removed.push_back(remove(range, whole_pages(*range, page_bytes)));
  }
  return removed;
}

std::vector<FreePages> RangeHeap::remove_parts(const ExtentSet& bounds) {
  std::vector<FreePages> removed;
  if (bounds.bytes() == 0) return removed;
  for (Range* range : ranges_with_pages(kSmallestPage)) {
    const std::vector<Extent> found = bounds.within(whole_pages(*range, kSmallestPage));
    // From the back, since `range` goes on being what lies before the removed extent.
    for (const Extent& parts : std::views::reverse(found)) removed.push_back(remove(range, parts));
  }
  return removed;
}

std::optional<FreePages> RangeHeap::remove_one_page(std::uint64_t page_bytes) {
  const std::vector<Range*> ranges = ranges_with_pages(page_bytes);
  if (ranges.empty()) return std::nullopt;
  const std::uint64_t start = whole_pages(*ranges.front(), page_bytes).start;
  return remove(ranges.front(), {start, start + page_bytes});
}

/// Splits the span around `extent`, and drops the halves that are empty.
FreePages RangeHeap::remove(Range* free_range, Extent extent) {
  const FreePages pages{extent, free_range->epoch};
  Range* range = take_inside(free_range, extent);
  const auto entry = std::prev(spans_.upper_bound(range->address));
  const auto [head, tail] = entry->second;
  if (range->after == tail) {
    recycle(tail);
  } else {
    Range* new_head = new_boundary(range->extent().end);
    new_head->after = range->after;
    range->after->before = new_head;
    spans_.emplace(new_head->address, Span{new_head, tail});
  }
  if (range->before == head) {
    recycle(head);
    spans_.erase(entry);
  } else {
    Range* new_tail = new_boundary(range->address);
    new_tail->before = range->before;
    range->before->after = new_tail;
    entry->second.tail = new_tail;
  }
  span_bytes_ -= range->size;
  recycle(range);
  return pages;
}

std::vector<FreePages> RangeHeap::free_pages(std::uint64_t page_bytes) const {
  std::vector<FreePages> pages;
  for (const Range* range : ranges_with_pages(page_bytes)) {
    pages.push_back({whole_pages(*range, page_bytes), range->epoch});
  }
  return pages;
}

std::vector<Range*> RangeHeap::ranges_with_pages(std::uint64_t page_bytes) const {
  std::vector<Range*> ranges;
  for (Range* first = first_above(bin_of(page_bytes) - 1); first != nullptr;
       first = first_above(first->bin)) {
    for (Range* range = first; range != nullptr; range = range->next) {
      if (!whole_pages(*range, page_bytes).empty()) ranges.push_back(range);
    }
  }
  return ranges;
}

std::vector<Extent> RangeHeap::free_edges() const {
  std::vector<Extent> edges;
  for (const auto& [start, span] : spans_) {
    const Range* first = span.head->after;
    const Range* last = span.tail->before;
    if (first->state == Range::State::free) edges.push_back(first->extent());
    if (last != first && last->state == Range::State::free) edges.push_back(last->extent());
  }
  return edges;
}

std::vector<Extent> RangeHeap::spans() const {
  std::vector<Extent> extents;
  extents.reserve(spans_.size());
  for (const auto& [start, span] : spans_) extents.push_back({start, span.tail->address});
  return extents;
}

Range* RangeHeap::new_boundary(std::uint64_t address) {
  Range* range = new_range();
  *range = Range{.address = address, .state = Range::State::boundary};
  return range;
}

void RangeHeap::add_spares() {
  // Slabs double up to a huge page, so that a stream with few blocks costs little.
  HugeVector<Range>& slab = slabs_.emplace_back(64U << std::min<std::size_t>(slabs_.size(), 9));
  for (auto range = slab.rbegin(); range != slab.rend(); ++range) recycle(&*range);
}

}  // namespace moorage::pool
