#include "memory/paging/disguise.hpp"

#include <algorithm>

#include "memory/paging/attempts.hpp"

namespace moorage::paging {

using gpu::Tier;
using pool::kSmallestPage;

bool DisguisedPages::are_needed(const pool::PageTable& table, std::span<const Disguise> disguises) {
  return std::ranges::any_of(disguises, [&](const Disguise& one) {
    if (one.extent.empty() || !table.holds(one.extent.start)) return false;
    const std::uint64_t on_host = total_size(table.on_host(one.extent));
    return on_host != (one.side == Tier::host ? one.extent.size() : 0);
  });
}

bool DisguisedPages::put_on(std::span<const Disguise> disguises) {
  const pool::PageTable& table = pages_.store.table();
  std::map<std::uint64_t, Tier> sides;  // Of each small page that has to be looked up.
  return attempt([&] {
    for (const auto& [extent, side] : disguises) {
      if (extent.empty() || !table.holds(extent.start)) continue;
      for (const pool::Backing& memory : table.backing_of(extent)) {
        const std::uint64_t start = memory.extent.start;
        for (std::uint64_t at = std::max(start, round_down(extent.start, kSmallestPage));
             at < std::min(memory.extent.end, extent.end); at += kSmallestPage) {
          sides[at] = side;
        }
        const Tier tier = table.at(round_down(start, table.page_bytes())).tier;
        if (tier == side || hidden_.contains(start)) continue;
        gpu::unmap_page(start, memory.extent.size());
        hidden_.emplace(start, memory);
      }
    }
    for (const auto& [start, memory] : hidden_) {
      for (auto one = sides.lower_bound(start); one != sides.lower_bound(memory.extent.end);
           ++one) {
        if (!stand_in(one->first, one->second)) return false;
      }
    }
    return true;
  });
}

bool DisguisedPages::stand_in(std::uint64_t address, Tier side) {
  std::optional<gpu::PageHandle>& page = stand_ins_[side];
  if (!page) page = gpu::create_page(pool_.device(), side, kSmallestPage);
  if (!page || !gpu::map_page(address, kSmallestPage, *page)) return false;
  covered_.push_back(address);
  return gpu::grant_access(address, kSmallestPage, pages_.store.mapper().users());
}

DisguisedPages::~DisguisedPages() {
  const auto insist_at = [](std::uint64_t address, auto call) {
    if (!insist(call)) stop_for_lost_address(address);
  };
  // These throw only if the context is broken, and then no address is used again.
  gpu::if_possible([&] {
    for (const std::uint64_t address : covered_) {
      insist_at(address, [&] {
        gpu::unmap_page(address, kSmallestPage);
        return true;
      });
    }
    for (const auto& entry : hidden_) {
      const pool::Backing& memory = entry.second;
      const std::uint64_t start = memory.extent.start;
      insist_at(start, [&] { return gpu::map_page(start, memory.extent.size(), memory.handle); });
      insist_at(start, [&] {
        return gpu::grant_access(start, memory.extent.size(), pages_.store.mapper().users());
      });
    }
  });
  for (const std::optional<gpu::PageHandle>& page : stand_ins_.values) {
    if (page) gpu::if_possible([&] { gpu::release_page(*page); });
  }
}

}  // namespace moorage::paging
