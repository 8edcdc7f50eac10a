#include "memory/pages/page_table.hpp"

#include <stdexcept>

#include "base/bytes.hpp"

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

const Page* PageTable::find(std::uint64_t address) const {
  const auto found = pages_.find(address);
  return found != pages_.end() ? &found->second : nullptr;
}

std::vector<Extent> PageTable::on_host(Extent extent) const {
  const std::lock_guard lock{changing_};
  return host_.within(extent);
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

void PageTable::require_unpinned(Extent pages) const {
  for (const auto& [address, page] : within(pages)) {
    if (page.pins > 0) throw std::logic_error{"a page that another process can reach was idle"};
  }
}

}  // namespace moorage::pool
