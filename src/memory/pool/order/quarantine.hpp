#pragma once

#include <map>
#include <vector>

#include "memory/pool/order/lane.hpp"

namespace moorage::pool {

/// Free pages that are on their way out of their lane, and wait for their epoch to finish. In the
/// lane, any free beside them would give them its newer epoch, and the wait would be for nothing.
/// Their own stream may still have them back at once. Every call needs the pool's mutex.
class Quarantine {
 public:
  struct Entry {
    FreePages pages;
    gpu::Stream stream = nullptr;
  };

  void add(const Lane& from, FreePages pages);
  /// Removes and returns the pages that were freed up to `finished`.
  [[nodiscard]] std::vector<Extent> remove_finished(gpu::Epoch finished);

  [[nodiscard]] std::vector<Extent> extents_of(const LaneKey& key) const;
  /// Removes and returns what it has of a lane's within `pages`.
  [[nodiscard]] std::vector<FreePages> take_back(const LaneKey& key, Extent pages);

  [[nodiscard]] const std::multimap<LaneKey, Entry>& all() const { return entries_; }
  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }
  /// An epoch after which it will be empty; zero if it is.
  [[nodiscard]] gpu::Epoch newest() const { return entries_.empty() ? 0 : newest_; }

 private:
  std::multimap<LaneKey, Entry> entries_;
  std::uint64_t bytes_ = 0;
  // No entry's epoch is outside these.
  gpu::Epoch oldest_ = UINT64_MAX;
  gpu::Epoch newest_ = 0;
};

}  // namespace moorage::pool
