#include "memory/fit/extent_set.hpp"

#include <algorithm>

namespace moorage::pool {

std::uint64_t total_size(const std::vector<Extent>& extents) {
  std::uint64_t bytes = 0;
  for (const Extent& extent : extents) bytes += extent.size();
  return bytes;
}

void ExtentSet::insert(Extent extent) {
  if (extent.empty()) return;
  bytes_ += extent.size();
  if (const auto before = start_by_end_.find(extent.start); before != start_by_end_.end()) {
    extent.start = before->second;
    start_by_end_.erase(before);
  }
  const auto after = start_by_end_.upper_bound(extent.end);
  if (after != start_by_end_.end() && after->second == extent.end) {
    after->second = extent.start;
  } else {
    start_by_end_.emplace(extent.end, extent.start);
  }
}

std::vector<Extent> ExtentSet::remove(Extent extent) {
  std::vector<Extent> parts = within(extent);
  for (const Extent& part : parts) {
    const auto whole = start_by_end_.lower_bound(part.end);
    if (whole->second < part.start) start_by_end_.emplace(part.start, whole->second);
    if (whole->first == part.end) {
      start_by_end_.erase(whole);
    } else {
      whole->second = part.end;
    }
    bytes_ -= part.size();
  }
  return parts;
}

std::vector<Extent> ExtentSet::within(Extent bounds) const {
  std::vector<Extent> parts;
  if (bounds.empty()) return parts;
  for (auto it = start_by_end_.upper_bound(bounds.start);
       it != start_by_end_.end() && it->second < bounds.end; ++it) {
    parts.push_back({std::max(it->second, bounds.start), std::min(it->first, bounds.end)});
  }
  return parts;
}

bool ExtentSet::contains(Extent extent) const {
  const auto it = start_by_end_.lower_bound(extent.end);
  return it != start_by_end_.end() && it->second <= extent.start;
}

}  // namespace moorage::pool
