#include "memory/pages/mapped_store.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace moorage::pool {
namespace {

/// The driver's cost is per page whatever its size, and the waste at the ends of blocks is in
/// proportion to that size. About this many pages in a full pool keep both small.
constexpr std::uint64_t kPagesWhenFull = 4096;
/// Live pages are remapped at every move. At 2 MiB that takes twice as long as their copies do.
constexpr std::uint64_t kPagesWhenPaging = 128;
constexpr std::uint64_t kLargestPage = 32_MiB;
constexpr std::uint64_t kLargestPageWhenPaging = 64_MiB;

}  // namespace

std::uint64_t page_size_for(std::uint64_t capacity, bool has_pager) {
  const std::uint64_t pages = has_pager ? kPagesWhenPaging : kPagesWhenFull;
  return std::clamp(std::bit_floor(capacity / pages), kSmallestPage,
                    has_pager ? kLargestPageWhenPaging : kLargestPage);
}

MappedStore::MappedStore(const gpu::Device& device, Budget& budget, bool has_pager)
    : PageStore{budget,
                std::max(page_size_for(budget.capacity(), has_pager), gpu::smallest_page(device))},
      device_{device},
      addresses_{budget.capacity() + budget.limit(Tier::host), page_bytes()},
      mapper_{device, budget, table_} {}

std::optional<std::vector<Extent>> MappedStore::take(const std::vector<Extent>& edges,
                                                     std::uint64_t size, Reach reach) {
  mapper_.undo_failure();
  remove_idle_parts();
  std::optional<Window> window = window_for(edges, size, reach);
  if (reach != Reach::idle) {
    lacked_addresses_ = false;
    if (!window && size <= obtainable({}, reach) && add_addresses(size)) {
      window = window_for(edges, size, reach);
    }
  }
  if (!window) return std::nullopt;

  const Extent pages = table_.pages_around(window->extent);
  if (window->missing_bytes > 0) {
    // Mapping is slow, so refuse the impossible before beginning.
    if (obtainable(pages, reach) < window->missing_bytes) return std::nullopt;
    if (!back(Tier::device, pages) && !(reach == Reach::host && back(Tier::host, pages))) {
      return std::nullopt;
    }
  }
  std::vector<Extent> taken = remove_idle(pages);
  for (const Extent& parts : idle_parts_on_device(pages)) {
    idle_parts_.remove(parts);
    taken.push_back(parts);
  }
  return taken;
}

std::optional<Window> MappedStore::window_for(const std::vector<Extent>& edges, std::uint64_t size,
                                              Reach reach) const {
  std::vector<Piece> pieces;
  const auto offer = [&](const std::vector<Extent>& extents, bool backed) {
    for (const Extent& extent : extents) pieces.push_back({extent, backed});
  };
  offer(edges, true);
  offer(idle_[Tier::device].all(), true);
  offer(idle_parts_on_device({0, UINT64_MAX}), true);
  if (reach != Reach::idle) offer(addresses_.holes_for(class_of(size, largest_small())), false);
  if (reach == Reach::host) offer(idle_[Tier::host].all(), true);
  return find_window(std::move(pieces), size, page_bytes());
}

bool MappedStore::add_addresses(std::uint64_t size) {
  const SizeClass size_class = class_of(size, largest_small());
  if (addresses_.grow(size, size_class)) return true;
  // Idle pages may be all that keeps other reservations from going back.
  for (const Tier tier : {Tier::device, Tier::host}) unmap_idle(tier, UINT64_MAX);
  addresses_.shrink(false);
  lacked_addresses_ = !addresses_.grow(size, size_class);
  return !lacked_addresses_;
}

/// The bytes of new pages, and of idle ones that could be moved.
std::uint64_t MappedStore::obtainable(Extent outside, Reach reach) const {
  const auto of = [&](Tier tier) { return mapper_.room(tier) + total_size(donors(tier, outside)); };
  return of(Tier::device) + (reach == Reach::host ? of(Tier::host) : 0);
}

/// Turns the holes among `pages` into idle pages: new ones while there is room, then others that
/// it moves. Host pages are slow to make, so there the order is the reverse. True if no hole is
/// left.
bool MappedStore::back(Tier tier, Extent pages) {
  ExtentSet& holes = addresses_.holes();
  const auto missing = [&] { return total_size(holes.within(pages)); };
  // A nearly full driver gives less than it shows as free, so the count is known only afterwards.
  if (tier == Tier::device) mapper_.add_spares(tier, missing());
  const std::uint64_t spare = mapper_.spare_bytes(tier);
  unmap(donors(tier, pages), tier, excess(missing(), spare));
  counters_.remapped += mapper_.spare_bytes(tier) - spare;
  if (tier == Tier::host) mapper_.add_spares(tier, missing());

  for (Extent hole : holes.within(pages)) {
    hole.end = std::min(hole.end, hole.start + mapper_.spare_bytes(tier));
    if (hole.empty()) break;
    ++counters_.takes;
    if (!mapper_.map(hole, tier)) {
      mapper_.undo_failure();
      break;
    }
    holes.remove(hole);
    idle_[tier].insert(hole);
  }
  return missing() == 0;
}

/// Idle pages that could be moved, shortest run first: long runs can still serve blocks in place.
std::vector<Extent> MappedStore::donors(Tier tier, Extent outside) const {
  std::vector<Extent> runs;
  for (const Extent& side : {Extent{0, outside.start}, Extent{outside.end, UINT64_MAX}}) {
    for (Extent run : idle_[tier].within(side)) {
      for (const std::uint64_t page : table_.registered(run)) {
        if (run.start < page) runs.push_back({run.start, page});
        run.start = page + page_bytes();
      }
      if (!run.empty()) runs.push_back(run);
    }
  }
  std::ranges::stable_sort(runs, {}, &Extent::size);
  return runs;
}

void MappedStore::unmap(const std::vector<Extent>& donors, Tier tier, std::uint64_t bytes) {
  for (const Extent& run : donors) {
    if (bytes == 0) break;
    ++counters_.returns;
    for (std::uint64_t end = run.end; end > run.start && bytes > 0; end -= page_bytes()) {
      const Extent page{end - page_bytes(), end};
      mapper_.unmap(page);
      idle_[tier].remove(page);
      addresses_.holes().insert(page);
      bytes = excess(bytes, page_bytes());
    }
  }
}

/// Parts are too small to move, so they go to the driver, which makes whole pages of them.
/// Registered ones stay, and serve where they are.
void MappedStore::give_back(Extent pages) {
  for (const Extent& parts : table_.parts().within(pages)) {
    if (pages.start < parts.start) PageStore::give_back({pages.start, parts.start});
    idle_parts_.insert(parts);
    pages.start = parts.end;
  }
  if (!pages.empty()) PageStore::give_back(pages);
  gpu::if_possible([this] { remove_idle_parts(); });
}

void MappedStore::remove_idle_parts() {
  for (const Extent& run : idle_parts_.all()) {
    bool has_returned = false;
    for (const Backing& part : table_.backing_of(run)) {
      if (!table_.registered(part.extent).empty()) continue;
      if (!std::exchange(has_returned, true)) ++counters_.returns;
      mapper_.remove_part(part);
      idle_parts_.remove(part.extent);
      const Extent page = table_.pages_around(part.extent);
      if (table_.find(page.start) == nullptr) addresses_.holes().insert(page);
    }
  }
}

std::vector<Extent> MappedStore::idle_parts_on_device(Extent bounds) const {
  ExtentSet parts;
  for (const Extent& run : idle_parts_.within(bounds)) {
    parts.insert(run);
    for (const Extent& on_host : table_.on_host(run)) parts.remove(on_host);
  }
  return parts.all();
}

void MappedStore::release(std::uint64_t keep_bytes, std::uint64_t /*least_bytes*/) {
  mapper_.undo_failure();
  remove_idle_parts();
  mapper_.release_spares(Tier::device);
  unmap_idle(Tier::host, UINT64_MAX);
  unmap_idle(Tier::device, excess(budget_.taken(Tier::device), keep_bytes));
  mapper_.release_spares(Tier::device);
  if (!keeps_host_pages) mapper_.release_spares(Tier::host);
  addresses_.shrink(true);
}

void MappedStore::replace(std::uint64_t address, Page page, bool was_copied) {
  const Page before = table_.at(address);
  table_.replace(address, page);
  mapper_.put_spare(before.tier, before.handle, was_copied ? address : 0);
  for (const Extent& idle : idle_[before.tier].remove({address, address + page_bytes()})) {
    idle_[page.tier].insert(idle);
  }
}

void MappedStore::replace(std::uint64_t address, Tier tier, const std::vector<Backing>& parts) {
  const Tier from = table_.at(address).tier;
  const std::vector<Backing> before = table_.backing_of({address, address + page_bytes()});
  table_.replace(address, tier, parts);
  for (const Backing& memory : before) mapper_.discard(from, memory);
  for (std::size_t count = 0; count < parts.size(); ++count) mapper_.count_part(tier);
}

std::uint64_t MappedStore::available(const std::vector<Extent>& freed) const {
  std::uint64_t bytes = room() + idle_[Tier::device].bytes();
  for (const Extent& pages : freed) bytes += table_.device_bytes_in(pages);
  return bytes;
}

BlockPages MappedStore::pages_of(Extent block) const {
  if (!device_.abilities().exports_pages) {
    throw Error{"this driver cannot export pages to another process; use memory mode 'plain'"};
  }
  std::vector<Backing> handles = table_.backing_of(block);
  const Extent extent{handles.front().extent.start, handles.back().extent.end};
  return {extent, std::move(handles)};
}

}  // namespace moorage::pool
