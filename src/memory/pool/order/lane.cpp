#include "memory/pool/order/lane.hpp"

#include <algorithm>
#include <array>
#include <span>
#include <utility>

namespace moorage::pool {
namespace {

constexpr std::array kSizeClasses{SizeClass::large, SizeClass::small};

/// The one that is named, or else both.
std::span<const SizeClass> classes(std::optional<SizeClass> only) {
  return only ? std::span{kSizeClasses}.subspan(static_cast<std::size_t>(*only), 1) : kSizeClasses;
}

template <typename T>
void append(std::vector<T>& all, const std::vector<T>& more) {
  all.insert(all.end(), more.begin(), more.end());
}

}  // namespace

std::uint8_t Lane::cares_for(const Order& order) const {
  return (key_.is_for_any_stream() ? kHasOtherUsers : 0) | (order.is_watched ? kIsWatched : 0);
}

Grant Lane::try_allocate(const LaneKey& key, std::uint32_t unless_held_by, const Order& order) {
  const std::lock_guard lock{lock_};
  if (key_ != key || (holders_ & unless_held_by) != 0) return {};
  const auto take = [&](RangeHeap& heap) { return heap.take(order.size()); };
  return grant(blocks_.add(class_for(order.size()), take), order, cares_for(order));
}

Grant Lane::allocate(const Order& order, SizeClass from, std::size_t tries) {
  const std::lock_guard lock{lock_};
  const auto take = [&](RangeHeap& /*heap*/) {
    return blocks_.heap(from).take_searching(order.size(), tries);
  };
  return grant(blocks_.add(from, take), order, cares_for(order));
}

Grant Lane::claim(const Order& order, std::uint64_t address) {
  const std::lock_guard lock{lock_};
  for (const SizeClass from : kSizeClasses) {
    const auto take = [&](RangeHeap& /*heap*/) {
      return blocks_.heap(from).take_exactly({address, address + order.size()});
    };
    if (Range* range = blocks_.add(from, take)) return grant(range, order, cares_for(order));
  }
  return {};
}

std::optional<Lane::Retired> Lane::retire(std::uint64_t address) {
  const std::lock_guard lock{lock_};
  Range*& link = blocks_.find(address);
  if (link == nullptr) return std::nullopt;
  Retired block{.view = view_of(*link), .key = key_, .was_pinned = (link->cares & kIsPinned) != 0};
  if ((link->cares & kHasOtherUsers) != 0) {
    if (auto entry = other_users_.extract(address)) block.other_users = std::move(entry.mapped());
  }
  block.range = retire(link);
  return block;
}

Range* Lane::try_retire_watched(std::uint64_t address, RangeView& view) {
  const std::lock_guard lock{lock_};
  Range*& link = blocks_.find(address);
  if (link == nullptr || (link->cares & kAllCares) != kIsWatched) return nullptr;
  view = view_of(*link);
  return retire(link);
}

void Lane::release(Range* retired, gpu::Epoch epoch) {
  const std::lock_guard lock{lock_};
  blocks_.release_as_of(retired, epoch);
}

bool Lane::add_user(std::uint64_t address, gpu::DeviceStream user) {
  const std::lock_guard lock{lock_};
  Range* range = blocks_.find(address);
  if (range == nullptr) return false;
  std::vector<gpu::DeviceStream>& users = other_users_[address];
  if (std::ranges::count(users, user) == 0) users.push_back(user);
  range->cares |= kHasOtherUsers;
  return true;
}

std::optional<LaneKind> Lane::kind_if_live(std::uint64_t address) {
  const std::lock_guard lock{lock_};
  return blocks_.find(address) != nullptr ? std::optional{key_.kind} : std::nullopt;
}

std::optional<RangeView> Lane::describe(std::uint64_t address) {
  const std::lock_guard lock{lock_};
  const Range* range = blocks_.find(address);
  return range != nullptr ? std::optional{view_of(*range)} : std::nullopt;
}

std::optional<RangeView> Lane::describe_around(std::uint64_t address) {
  const std::lock_guard lock{lock_};
  const Range* range = blocks_.find_around(address);
  return range != nullptr ? std::optional{view_of(*range)} : std::nullopt;
}

std::optional<MarkedBlock> Lane::mark(std::uint64_t address, Marks marks) {
  const std::lock_guard lock{lock_};
  Range* range = blocks_.find_around(address);
  if (range == nullptr) return std::nullopt;
  const MarkedBlock block{range->extent(), static_cast<Marks>(range->cares & ~kAllCares)};
  range->cares |= marks;
  return block;
}

bool Lane::pin(std::uint64_t address) {
  const std::lock_guard lock{lock_};
  Range* range = blocks_.find(address);
  if (range == nullptr || (range->cares & kIsPinned) != 0) return false;
  range->cares |= kIsPinned;
  return true;
}

void Lane::add_pages(SizeClass to, FreePages pages, bool join_before, bool join_after) {
  const std::lock_guard lock{lock_};
  blocks_.heap(to).add(pages, join_before, join_after);
}

std::vector<Extent> Lane::free_edges(SizeClass of) {
  const std::lock_guard lock{lock_};
  return blocks_.heap(of).free_edges();
}

std::vector<FreePages> Lane::free_pages(std::uint64_t page_bytes, std::optional<SizeClass> of) {
  const std::lock_guard lock{lock_};
  std::vector<FreePages> pages;
  for (const SizeClass one : classes(of)) append(pages, blocks_.heap(one).free_pages(page_bytes));
  return pages;
}

std::vector<FreePages> Lane::remove_pages(std::uint64_t page_bytes, gpu::Epoch epoch,
                                          std::optional<SizeClass> of) {
  const std::lock_guard lock{lock_};
  std::vector<FreePages> pages;
  for (const SizeClass one : classes(of)) {
    append(pages, blocks_.heap(one).remove_pages(page_bytes, epoch));
  }
  return pages;
}

std::optional<FreePages> Lane::remove_one_page(std::uint64_t page_bytes, SizeClass of) {
  const std::lock_guard lock{lock_};
  return blocks_.heap(of).remove_one_page(page_bytes);
}

Lane::Sums Lane::sums() {
  const std::lock_guard lock{lock_};
  Sums sums{.live_blocks = blocks_.live_blocks()};
  for (const SizeClass one : kSizeClasses) {
    sums.free_bytes += blocks_.heap(one).free_bytes();
    sums.page_bytes += blocks_.heap(one).span_bytes();
  }
  return sums;
}

std::vector<Extent> Lane::spans() {
  const std::lock_guard lock{lock_};
  std::vector<Extent> all;
  for (const SizeClass one : kSizeClasses) append(all, blocks_.heap(one).spans());
  return all;
}

void Lane::append_ranges(std::vector<RangeView>& ranges) {
  const std::lock_guard lock{lock_};
  for (const SizeClass one : kSizeClasses) {
    blocks_.heap(one).for_each([&](const Range& range) { ranges.push_back(view_of(range)); });
  }
}

void Lane::assign(const LaneKey& key, gpu::Stream stream, std::shared_ptr<const Arena> arena,
                  std::uint64_t largest_small) {
  const std::lock_guard lock{lock_};
  key_ = key;
  arena_id_ = key.arena();
  stream_ = stream;
  // A graph's layout is restored by address, so an arena keeps all its blocks in one heap.
  largest_small_ = arena ? 0 : largest_small;
  arena_ = std::move(arena);
  lending_ = Lending::never;
}

void Lane::set_holders(std::uint32_t holders) {
  const std::lock_guard lock{lock_};
  holders_ = holders;
}

std::optional<LaneKey> Lane::key_if_held(gpu::Stream stream, std::uint32_t by) {
  const std::lock_guard lock{lock_};
  return stream_ == stream && (holders_ & by) != 0 ? std::optional{key_} : std::nullopt;
}

}  // namespace moorage::pool
