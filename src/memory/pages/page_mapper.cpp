#include "memory/pages/page_mapper.hpp"

#include <algorithm>

namespace moorage::pool {

PageMapper::PageMapper(const gpu::Device& device, Budget& budget, PageTable& table)
    : device_{device}, budget_{budget}, table_{table}, users_{device.ordinal()} {}

PageMapper::~PageMapper() {
  gpu::if_possible([this] {
    for (const Extent& run : table_.parts().all()) {
      for (const Backing& part : table_.backing_of(run)) remove_part(part);
    }
    unmap({0, UINT64_MAX});
  });
  gpu::if_possible([this] { release_spares(); });
}

void PageMapper::add_spares(Tier tier, std::uint64_t bytes) {
  for (bytes = std::min(bytes, room(tier)); spare_bytes(tier) < bytes;) {
    if (!add_spare(tier)) return;
  }
}

std::optional<gpu::PageHandle> PageMapper::create(Tier tier, std::uint64_t bytes) {
  if (tier == Tier::host && !budget_.host_ledger.claim(bytes)) return std::nullopt;
  const auto withdraw_claim = [&] {
    if (tier == Tier::host) budget_.host_ledger.release(bytes);
  };
  std::optional<gpu::PageHandle> page;
  try {
    page = gpu::create_page(device_, tier, bytes);
  } catch (const std::exception&) {
    withdraw_claim();
    throw;
  }
  if (!page) withdraw_claim();
  return page;
}

bool PageMapper::add_spare(Tier tier) {
  const std::optional<gpu::PageHandle> page = create(tier, table_.page_bytes());
  if (!page) return false;
  put_spare(tier, *page);
  budget_.add(tier, table_.page_bytes());
  return true;
}

std::optional<gpu::PageHandle> PageMapper::create_part(Tier tier) {
  return create(tier, kSmallestPage);
}

void PageMapper::discard(Tier tier, const Backing& memory) {
  discarded_[tier].push_back(memory);
  gpu::if_possible([&] { release_discarded(tier); });
}

void PageMapper::remove_part(const Backing& part) {
  const Tier tier = table_.at(table_.pages_around(part.extent).start).tier;
  gpu::unmap_page(part.extent.start, part.extent.size());
  table_.erase_part(part.extent.start);
  discard(tier, part);
}

std::optional<gpu::PageHandle> PageMapper::take_spare(Tier tier) {
  if (spares_[tier].empty()) add_spares(tier, table_.page_bytes());
  if (spares_[tier].empty()) return std::nullopt;
  const gpu::PageHandle page = spares_[tier].back().handle;
  spares_[tier].pop_back();
  return page;
}

std::optional<gpu::PageHandle> PageMapper::take_copy_of(std::uint64_t address) {
  std::vector<Spare>& spares = spares_[Tier::host];
  const auto found = std::ranges::find(spares, address, &Spare::copy_of);
  if (found == spares.end()) return std::nullopt;
  std::swap(*found, spares.back());
  return take_spare(Tier::host);
}

void PageMapper::forget_copies() {
  for (Spare& spare : spares_[Tier::host]) spare.copy_of = 0;
}

std::optional<std::uint64_t> PageMapper::second_address(gpu::PageHandle page) {
  const std::uint64_t bytes = table_.page_bytes();
  SecondAddress& second = second_addresses_[page];
  if (second.address == 0) second.address = gpu::reserve_addresses(bytes, bytes).value_or(0);
  if (second.address == 0) return std::nullopt;
  second.is_mapped = second.is_mapped || gpu::map_page(second.address, bytes, page);
  second.is_usable =
      second.is_usable ||
      (second.is_mapped && gpu::grant_access(second.address, bytes, users().first(1)));
  return second.is_usable ? std::optional{second.address} : std::nullopt;
}

void PageMapper::drop_second_address(gpu::PageHandle page) {
  const auto found = second_addresses_.find(page);
  if (found == second_addresses_.end()) return;
  SecondAddress& second = found->second;
  if (second.is_mapped) gpu::unmap_page(second.address, table_.page_bytes());
  second.is_mapped = second.is_usable = false;
  if (second.address != 0) gpu::free_addresses(second.address, table_.page_bytes());
  second_addresses_.erase(found);
}

bool PageMapper::map(Extent hole, Tier tier) {
  unfinished_ = hole;
  for (std::uint64_t page = hole.start; page < hole.end; page += table_.page_bytes()) {
    if (!gpu::map_page(page, table_.page_bytes(), spares_[tier].back().handle)) return false;
    table_.insert(page, {.tier = tier, .handle = spares_[tier].back().handle});
    spares_[tier].pop_back();
  }
  if (!gpu::grant_access(hole.start, hole.size(), users_)) return false;
  unfinished_ = {};
  return true;
}

void PageMapper::undo_failure() {
  unmap(unfinished_);
  unfinished_ = {};
}

void PageMapper::unmap(Extent pages) {
  table_.require_unpinned(pages);
  while (!table_.within(pages).empty()) {
    const auto [address, page] = table_.within(pages).front();
    gpu::unmap_page(address, table_.page_bytes());
    put_spare(page.tier, page.handle);
    table_.erase(address);
  }
}

void PageMapper::release_spares() {
  for (const Tier tier : {Tier::device, Tier::host}) release_spares(tier);
}

void PageMapper::release_spares(Tier tier, std::uint64_t keep_bytes) {
  release_discarded(tier);
  for (auto& spares = spares_[tier]; spare_bytes(tier) > keep_bytes; spares.pop_back()) {
    if (being_copied_.contains(spares.back().handle)) return;
    release(tier, spares.back().handle, table_.page_bytes());
  }
}

void PageMapper::release_discarded(Tier tier) {
  for (auto& all = discarded_[tier]; !all.empty(); all.pop_back()) {
    if (being_copied_.contains(all.back().handle)) return;
    release(tier, all.back().handle, all.back().extent.size());
  }
}

void PageMapper::release(Tier tier, gpu::PageHandle handle, std::uint64_t bytes) {
  drop_second_address(handle);
  gpu::release_page(handle);
  budget_.subtract(tier, bytes);
  if (tier == Tier::host) budget_.host_ledger.release(bytes);
}

void PageMapper::allow_peer(int ordinal) {
  if (std::ranges::count(users_, ordinal) > 0) return;
  for (const auto& [extent, handle] : table_.backing_of({0, UINT64_MAX})) {
    if (!gpu::grant_access(extent.start, extent.size(), {&ordinal, 1})) {
      throw Error{"the other GPU has no memory left to map the pool's pages; free some there"};
    }
  }
  users_.push_back(ordinal);
}

}  // namespace moorage::pool
