#include "memory/pool/order/quarantine.hpp"

#include <algorithm>

namespace moorage::pool {

namespace {

Epoch earliest_exit(const Quarantine::Entry& entry) {
  return entry.mark ? entry.for_fence : entry.pages.epoch;
}

}  // namespace

void Quarantine::add(const LaneKey& from, Entry entry) {
  bytes_ += entry.pages.extent.size();
  oldest_ = std::min(oldest_, earliest_exit(entry));
  newest_ = std::max(newest_, entry.pages.epoch);
  entries_.emplace(from, std::move(entry));
}

std::vector<Extent> Quarantine::remove_finished(Epoch finished) {
  std::vector<Extent> removed;
  if (finished < oldest_) return removed;
  oldest_ = Epoch::all;
  std::erase_if(entries_, [&](const auto& keyed) {
    const Entry& entry = keyed.second;
    if (entry.pages.epoch > finished && (entry.for_fence > finished || !entry.mark.is_passed())) {
      oldest_ = std::min(oldest_, earliest_exit(entry));
      return false;
    }
    removed.push_back(entry.pages.extent);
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

std::vector<Quarantine::Entry> Quarantine::take_out(Extent pages) {
  std::vector<Entry> taken;
  std::multimap<LaneKey, Entry> rests;
  std::erase_if(entries_, [&](const auto& keyed) {
    const auto piece = [&](Extent extent) {
      Entry entry = keyed.second;
      entry.pages.extent = extent;
      return entry;
    };
    const Extent whole = keyed.second.pages.extent;
    const Extent part{std::max(whole.start, pages.start), std::min(whole.end, pages.end)};
    if (part.empty()) return false;
    taken.push_back(piece(part));
    bytes_ -= part.size();
    for (const Extent rest : {Extent{whole.start, part.start}, Extent{part.end, whole.end}}) {
      if (!rest.empty()) rests.emplace(keyed.first, piece(rest));
    }
    return true;
  });
  entries_.merge(rests);
  return taken;
}

}  // namespace moorage::pool
