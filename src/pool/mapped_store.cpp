#include "pool/mapped_store.hpp"

#include <algorithm>
#include <utility>

#include "base/bytes.hpp"

namespace moorage::pool {
namespace {

std::uint64_t total_size(const std::vector<Extent>& extents) {
  std::uint64_t bytes = 0;
  for (const Extent& extent : extents) bytes += extent.size();
  return bytes;
}

}  // namespace

MappedStore::MappedStore(const Device& device, const PoolSettings& settings,
                         StoreCounters& counters)
    : device_{device}, counters_{counters}, mapper_{device, settings, counters} {
  holes_.insert(mapper_.addresses());
}

std::optional<std::vector<Extent>> MappedStore::take(const std::vector<Extent>& edges,
                                                     std::uint64_t size, Reach reach) {
  std::vector<Piece> pieces;
  const auto offer = [&](const std::vector<Extent>& extents, bool backed) {
    for (const Extent& extent : extents) pieces.push_back({extent, backed});
  };
  offer(edges, true);
  offer(idle_[Tier::device].all(), true);
  if (reach != Reach::idle) offer(holes_.all(), false);
  if (reach == Reach::host) offer(idle_[Tier::host].all(), true);

  const std::uint64_t page = mapper_.page_bytes();
  const std::optional<Window> window = find_window(std::move(pieces), size, page);
  if (!window) return std::nullopt;
  const Extent pages{round_down(window->extent.start, page), round_up(window->extent.end, page)};
  if (window->missing_bytes > 0 && !back(pages, window->missing_bytes, reach)) return std::nullopt;

  std::vector<Extent> taken = idle_[Tier::device].remove(pages);
  for (const Extent& extent : idle_[Tier::host].remove(pages)) taken.push_back(extent);
  return taken;
}

/// Turns the holes among `pages` into idle pages, of the device as far as it goes.
bool MappedStore::back(Extent pages, std::uint64_t missing_bytes, Reach reach) {
  const auto obtainable = [&](Tier tier) {
    return mapper_.room(tier) + total_size(donors(tier, pages));
  };
  const std::uint64_t on_host = reach == Reach::host ? obtainable(Tier::host) : 0;
  // Mapping is slow, so refuse the impossible before beginning.
  if (obtainable(Tier::device) + on_host < missing_bytes) return false;
  if (back_from(Tier::device, pages)) return true;
  if (reach != Reach::host) return false;
  if (!std::exchange(overflow_announced_, true)) {
    announce_overflow(device_, counters_.held, mapper_.host_limit());
  }
  return back_from(Tier::host, pages);
}

/// Uses new pages while there is room, then moves idle ones. True if no hole is left.
bool MappedStore::back_from(Tier tier, Extent pages) {
  const auto missing = [&] { return total_size(holes_.within(pages)); };
  // A nearly full driver gives less than it shows as free, so the count is known only afterwards.
  mapper_.add_spares(tier, missing());
  const std::uint64_t spare = mapper_.spare_bytes(tier);
  unmap(donors(tier, pages), tier, excess(missing(), spare));
  counters_.remapped += mapper_.spare_bytes(tier) - spare;

  for (Extent hole : holes_.within(pages)) {
    hole.end = std::min(hole.end, hole.start + mapper_.spare_bytes(tier));
    if (hole.empty() || !mapper_.map(hole, tier)) break;
    holes_.remove(hole);
    idle_[tier].insert(hole);
  }
  return missing() == 0;
}

/// Idle pages that could be moved, shortest run first: long runs can still serve blocks in place.
std::vector<Extent> MappedStore::donors(Tier tier, Extent outside) const {
  std::vector<Extent> runs = idle_[tier].within({0, outside.start});
  for (const Extent& run : idle_[tier].within({outside.end, UINT64_MAX})) runs.push_back(run);
  std::ranges::stable_sort(runs, {}, &Extent::size);
  return runs;
}

void MappedStore::unmap(const std::vector<Extent>& donors, Tier tier, std::uint64_t bytes) {
  const std::uint64_t page_bytes = mapper_.page_bytes();
  for (const Extent& run : donors) {
    if (bytes == 0) break;
    ++counters_.returns;
    for (std::uint64_t end = run.end; end > run.start && bytes > 0; end -= page_bytes) {
      const Extent page{end - page_bytes, end};
      mapper_.unmap(page.start);
      idle_[tier].remove(page);
      holes_.insert(page);
      bytes = excess(bytes, page_bytes);
    }
  }
}

void MappedStore::give_back(Extent pages) {
  while (!pages.empty()) {
    const Tier tier = mapper_.tier_of(pages.start);
    std::uint64_t end = spills() ? pages.start : pages.end;
    while (end < pages.end && mapper_.tier_of(end) == tier) end += mapper_.page_bytes();
    idle_[tier].insert({pages.start, end});
    pages.start = end;
  }
}

void MappedStore::release(std::uint64_t keep_bytes, std::uint64_t /*least_bytes*/) {
  mapper_.release_spares();
  unmap(donors(Tier::host, {}), Tier::host, UINT64_MAX);
  unmap(donors(Tier::device, {}), Tier::device, excess(counters_.held, keep_bytes));
  mapper_.release_spares();
}

std::vector<Extent> MappedStore::idle() const {
  std::vector<Extent> runs = idle_[Tier::device].all();
  for (const Extent& run : idle_[Tier::host].all()) runs.push_back(run);
  return runs;
}

BlockPages MappedStore::pages_of(Extent block) const {
  const std::uint64_t page_bytes = mapper_.page_bytes();
  BlockPages pages{{round_down(block.start, page_bytes), round_up(block.end, page_bytes)}};
  for (std::uint64_t page = pages.extent.start; page < pages.extent.end; page += page_bytes) {
    pages.handles.push_back(mapper_.shareable_handle(page));
  }
  return pages;
}

}  // namespace moorage::pool
