#include "pool/set_aside.hpp"

#include <algorithm>

namespace moorage::pool {

SetAside::SetAside(Lane& lane, std::uint64_t page_bytes) : lane_{lane} {
  const auto lock = lane.lock_settled();
  ranges_ = lane.heap.take_pages(page_bytes, UINT64_MAX);
}

SetAside::~SetAside() {
  const std::lock_guard lock{lane_.lock};
  for (Range* range : ranges_) lane_.heap.release_as_of(range, range->epoch);
}

std::uint64_t SetAside::newest_epoch() const {
  std::uint64_t newest = 0;
  for (const Range* range : ranges_) newest = std::max(newest, range->epoch);
  return newest;
}

std::vector<Extent> SetAside::remove_idle() {
  std::vector<Extent> removed;
  removed.reserve(ranges_.size());
  const std::lock_guard lock{lane_.lock};
  std::erase_if(ranges_, [&](Range* range) {
    if (range->epoch > lane_.finished_epoch()) return false;
    removed.push_back(lane_.heap.remove(range));
    return true;
  });
  return removed;
}

}  // namespace moorage::pool
