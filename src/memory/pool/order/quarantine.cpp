#include "memory/pool/order/quarantine.hpp"

#include <algorithm>

namespace moorage::pool {

void Quarantine::add(const Lane& from, FreePages pages) {
  entries_.emplace(from.key(), Entry{pages, from.stream()});
  bytes_ += pages.extent.size();
  oldest_ = std::min(oldest_, pages.epoch);
  newest_ = std::max(newest_, pages.epoch);
}

std::vector<Extent> Quarantine::remove_finished(gpu::Epoch finished) {
  std::vector<Extent> removed;
  if (finished < oldest_) return removed;
  oldest_ = UINT64_MAX;
  std::erase_if(entries_, [&](const auto& entry) {
    const auto [extent, epoch] = entry.second.pages;
    if (epoch > finished) {
      oldest_ = std::min(oldest_, epoch);
      return false;
    }
    removed.push_back(extent);
    return true;
  });
  bytes_ -= total_size(removed);
  return removed;
}

std::vector<Extent> Quarantine::extents_of(const LaneKey& key) const {
  std::vector<Extent> extents;
  for (auto [entry, end] = entries_.equal_range(key); entry != end; ++entry) {
    extents.push_back(entry->second.pages.extent);
  }
  return extents;
}

std::vector<FreePages> Quarantine::take_back(const LaneKey& key, Extent pages) {
  std::vector<FreePages> taken;
  std::vector<Entry> rests;
  for (auto [entry, end] = entries_.equal_range(key); entry != end;) {
    const auto [whole, epoch] = entry->second.pages;
    const Extent part{std::max(whole.start, pages.start), std::min(whole.end, pages.end)};
    if (part.empty()) {
      ++entry;
      continue;
    }
    taken.push_back({part, epoch});
    bytes_ -= part.size();
    for (const Extent rest : {Extent{whole.start, part.start}, Extent{part.end, whole.end}}) {
      if (!rest.empty()) rests.push_back({{rest, epoch}, entry->second.stream});
    }
    entry = entries_.erase(entry);
  }
  for (const Entry& rest : rests) entries_.emplace(key, rest);
  return taken;
}

}  // namespace moorage::pool
