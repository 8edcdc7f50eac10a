#include "memory/paging/stand_ins.hpp"

#include <algorithm>

#include "memory/pages/attempts.hpp"

namespace moorage::paging {

using gpu::Location;
using pool::kSmallestPage;

bool StandInPages::are_needed(const pages::PageTable& table, std::span<const StandIn> stand_ins) {
  return std::ranges::any_of(stand_ins, [&](const StandIn& one) {
    if (one.extent.empty() || !table.holds(one.extent.start)) return false;
    const std::uint64_t on_host = total_size(table.on_host(one.extent));
    return on_host != (one.side == Location::host ? one.extent.size() : 0);
  });
}

bool StandInPages::map(std::span<const StandIn> stand_ins) {
  const pages::PageTable& table = space_.table();
  std::map<std::uint64_t, Location> sides;  // Of each small page that has to be looked up.
  return pages::attempt([&] {
    for (const auto& [extent, side] : stand_ins) {
      if (extent.empty() || !table.holds(extent.start)) continue;
      for (const pages::Backing& memory : table.backing_of(extent)) {
        const std::uint64_t start = memory.extent.start;
        for (std::uint64_t at = std::max(start, round_down(extent.start, kSmallestPage));
             at < std::min(memory.extent.end, extent.end); at += kSmallestPage) {
          sides[at] = side;
        }
        if (pages::kTraits[memory.store].location == side || hidden_.contains(start)) continue;
        memory.area->unmap(memory);
        hidden_.emplace(start, memory);
      }
    }
    for (const auto& [start, memory] : hidden_) {
      for (auto one = sides.lower_bound(start); one != sides.lower_bound(memory.extent.end);
           ++one) {
        if (!cover(one->first, one->second, memory.area->users())) return false;
      }
    }
    return true;
  });
}

bool StandInPages::cover(std::uint64_t address, Location side, std::span<const int> users) {
  if (!handles_.contains(side)) {
    const auto page = gpu::create_page(space_.device(), side, kSmallestPage);
    if (!page) return false;
    handles_[side] = *page;
  }
  if (!gpu::map_page(address, kSmallestPage, handles_[side])) return false;
  covered_.push_back(address);
  return gpu::grant_access(address, kSmallestPage, users);
}

StandInPages::~StandInPages() {
  // These throw only if the context is broken, and then no address is used again.
  gpu::if_possible([&] {
    for (const std::uint64_t address : covered_) {
      pages::insist(address, [&] { gpu::unmap_page(address, kSmallestPage); });
    }
    for (const auto& entry : hidden_) {
      pages::insist(entry.first, [&] { return entry.second.area->map(entry.second); });
    }
  });
  for (const auto& entry : handles_) gpu::if_possible([&] { gpu::release_page(entry.second); });
}

}  // namespace moorage::paging
