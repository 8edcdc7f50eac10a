#pragma once

#include <set>
#include <span>
#include <unordered_map>

#include "memory/paging/policy.hpp"
#include "memory/paging/progress.hpp"

namespace moorage::paging {

/// Which pages may move beside running work, and which are moving. The pager's mutex guards it.
class Claims {
 public:
  explicit Claims(std::uint64_t page_bytes) : page_bytes_{page_bytes} {}

  /// The launch with this ticket may use these addresses.
  void claim(std::span<const Extent> extents, Ticket ticket);
  void claim_all(Ticket ticket) { all_claimed_by_ = ticket; }
  /// For as long as the block lives, any launch may use it.
  void note_escape(Extent block);

  /// Whether no work that we can know of uses the page, now that `finished` has.
  [[nodiscard]] bool is_unclaimed(PageId page, Ticket finished);

  void take_off(const Moves& moves);
  void land(PageId page) { in_flight_.erase(page); }
  void land_all() { in_flight_.clear(); }
  [[nodiscard]] bool is_any_in_flight() const { return !in_flight_.empty(); }
  [[nodiscard]] bool is_any_in_flight(std::span<const Extent> extents) const;

 private:
  std::uint64_t page_bytes_;
  std::unordered_map<PageId, Ticket> claimed_by_;
  Ticket all_claimed_by_ = 0;
  /// The starts of the blocks in each page that had escaped. Some have been freed since.
  std::unordered_map<PageId, std::set<std::uint64_t>> escaped_;
  std::set<PageId> in_flight_;
};

}  // namespace moorage::paging
