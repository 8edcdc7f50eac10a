#include "memory/pages/page_table.hpp"

#include <algorithm>
#include <stdexcept>

#include "base/bytes.hpp"
#include "memory/fit/range_heap.hpp"

namespace moorage::pool {

Extent PageTable::pages_around(Extent extent) const {
  return {round_down(extent.start, page_bytes_), round_up(extent.end, page_bytes_)};
}

void PageTable::insert(std::uint64_t address, Page page) {
  const std::lock_guard lock{changing_};
  pages_.emplace(address, page);
  if (page.tier == gpu::Tier::host) host_.insert({address, address + page_bytes_});
}

void PageTable::erase(std::uint64_t address) {
  const std::lock_guard lock{changing_};
  pages_.erase(address);
  host_.remove({address, address + page_bytes_});
}

void PageTable::replace(std::uint64_t address, Page page) {
  const std::lock_guard lock{changing_};
  pages_.at(address) = page;
  host_.remove({address, address + page_bytes_});
  if (page.tier == gpu::Tier::host) host_.insert({address, address + page_bytes_});
}

void PageTable::replace(std::uint64_t address, gpu::Tier tier, const std::vector<Backing>& parts) {
  const Extent page{address, address + page_bytes_};
  const std::lock_guard lock{changing_};
  pages_.at(address) = {.tier = tier, .is_split = true};
  parts_.erase(parts_.lower_bound(page.start), parts_.lower_bound(page.end));
  part_addresses_.remove(page);
  host_.remove(page);
  for (const Backing& part : parts) {
    parts_.emplace(part.extent.start, part.handle);
    part_addresses_.insert(part.extent);
    if (tier == gpu::Tier::host) host_.insert(part.extent);
  }
}

void PageTable::erase_part(std::uint64_t address) {
  const Extent part{address, address + kSmallestPage};
  const std::lock_guard lock{changing_};
  parts_.erase(address);
  part_addresses_.remove(part);
  host_.remove(part);
  const Extent page = pages_around(part);
  if (part_addresses_.within(page).empty()) pages_.erase(page.start);
}

std::vector<Backing> PageTable::backing_of(Extent extent) const {
  std::vector<Backing> all;
  for (const auto& [address, page] : within({round_down(extent.start, page_bytes_), extent.end})) {
    if (!page.is_split) {
      all.push_back({{address, address + page_bytes_}, page.handle});
      continue;
    }
    const std::uint64_t end = std::min(extent.end, address + page_bytes_);
    for (auto part = parts_.lower_bound(std::max(address, round_down(extent.start, kSmallestPage)));
         part != parts_.end() && part->first < end; ++part) {
      all.push_back({{part->first, part->first + kSmallestPage}, part->second});
    }
  }
  return all;
}

std::uint64_t PageTable::bytes_of(std::uint64_t address) const {
  return at(address).is_split ? total_size(part_addresses_.within({address, address + page_bytes_}))
                              : page_bytes_;
}

bool PageTable::is_split(std::uint64_t address) const {
  const std::lock_guard lock{changing_};
  const Page* page = find(address);
  return page != nullptr && page->is_split;
}

const Page* PageTable::find(std::uint64_t address) const {
  const auto found = pages_.find(address);
  return found != pages_.end() ? &found->second : nullptr;
}

std::vector<Extent> PageTable::on_host(Extent extent) const {
  const std::lock_guard lock{changing_};
  return host_.within(extent);
}

bool PageTable::holds(std::uint64_t address) const {
  const std::lock_guard lock{changing_};
  const Page* page = find(round_down(address, page_bytes_));
  return page != nullptr && (!page->is_split || part_addresses_.contains({address, address + 1}));
}

std::uint64_t PageTable::host_bytes() const {
  const std::lock_guard lock{changing_};
  return host_.bytes();
}

std::vector<std::uint64_t> PageTable::unpinned(gpu::Tier tier) const {
  const std::lock_guard lock{changing_};
  std::vector<std::uint64_t> addresses;
  for (const auto& [address, page] : pages_) {
    if (page.tier == tier && page.pins == 0) addresses.push_back(address);
  }
  return addresses;
}

void PageTable::pin(Extent block) {
  const std::lock_guard lock{changing_};
  for (const auto& [address, page] : within(pages_around(block))) ++pages_.at(address).pins;
}

void PageTable::unpin(Extent block) {
  const std::lock_guard lock{changing_};
  for (const auto& [address, page] : within(pages_around(block))) --pages_.at(address).pins;
}

void PageTable::register_memory(Extent memory) {
  for (const Backing& one : backing_of(memory)) {
    ++registrations_[one.extent.start];
    pin(one.extent);
  }
}

void PageTable::deregister_memory(Extent memory) {
  for (const Backing& one : backing_of(memory)) {
    if (--registrations_.at(one.extent.start) == 0) registrations_.erase(one.extent.start);
    unpin(one.extent);
  }
}

void PageTable::require_unpinned(Extent pages) const {
  for (const auto& [address, page] : within(pages)) {
    if (page.pins > 0) throw std::logic_error{"a page that another process can reach was idle"};
  }
}

}  // namespace moorage::pool
