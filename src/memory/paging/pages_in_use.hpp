#pragma once

#include <set>
#include <span>
#include <unordered_map>

#include "memory/paging/policy.hpp"
#include "memory/paging/progress.hpp"

namespace moorage::paging {

/// Which pages may move beside running work, and which are moving. `Traffic` guards it.
class PagesInUse {
 public:
  explicit PagesInUse(std::uint64_t page_bytes) : page_bytes_{page_bytes} {}

  /// The launch with this number may use these addresses.
  void claim(std::span<const Extent> extents, LaunchNumber number);
  void claim_all(LaunchNumber number) { all_claimed_by_ = number; }
  /// For as long as the block lives, any launch may use it.
  void note_escape(Extent block);

  /// Whether no work that we can know of uses the page, now that `finished` has.
  [[nodiscard]] bool is_unclaimed(PageId page, LaunchNumber finished);

  void take_off(const Moves& moves);
  void land(PageId page) { in_flight_.erase(page); }
  void land_all() { in_flight_.clear(); }
  [[nodiscard]] bool is_any_in_flight() const { return !in_flight_.empty(); }
  [[nodiscard]] bool is_any_in_flight(std::span<const Extent> extents) const;

 private:
  std::uint64_t page_bytes_;
  std::unordered_map<PageId, LaunchNumber> claimed_by_;
  LaunchNumber all_claimed_by_ = 0;
  /// The starts of the blocks in each page that had escaped. Some have been freed since.
  std::unordered_map<PageId, std::set<std::uint64_t>> escaped_;
  std::set<PageId> in_flight_;
};

}  // namespace moorage::paging
