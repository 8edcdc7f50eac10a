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
    /// The pages may also leave once this earlier epoch has finished and `mark` is passed.
    Epoch for_fence = Epoch::none;
    StreamMark mark;

    [[nodiscard]] bool awaits_only_mark(Epoch finished) const {
      return mark && for_fence <= finished;
    }
    /// Whether its stream may have got past its stream-ordered frees long ago, unseen.
    [[nodiscard]] bool may_be_over(Epoch finished) const {
      return (!mark || mark.is_late) && for_fence <= finished;
    }
  };

  void add(const LaneKey& from, Entry entry);
  /// Removes and returns the pages that may leave once `finished` has. Needs a `Relaxed`.
  [[nodiscard]] std::vector<Extent> remove_finished(Epoch finished);

  [[nodiscard]] std::vector<Extent> extents_of(const LaneKey& key) const;
  /// Removes and returns what it has within `pages`.
  [[nodiscard]] std::vector<Entry> take_out(Extent pages);

  [[nodiscard]] const std::multimap<LaneKey, Entry>& all() const { return entries_; }
  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }
  /// An epoch after which it will be empty; `none` if it is.
  [[nodiscard]] Epoch newest() const { return entries_.empty() ? Epoch::none : newest_; }

 private:
  std::multimap<LaneKey, Entry> entries_;
  std::uint64_t bytes_ = 0;
  // No entry can leave before the first has finished, and all can after the second.
  Epoch oldest_ = Epoch::all;
  Epoch newest_ = Epoch::none;
};

}  // namespace moorage::pool
