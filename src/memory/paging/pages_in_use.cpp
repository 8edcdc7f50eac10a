#include "memory/paging/pages_in_use.hpp"

#include <algorithm>

#include "memory/paging/call_arguments.hpp"

namespace moorage::paging {
namespace {

/// A claim outlasts its launch by this many more. Libraries have one kernel write a table of its
/// operands' addresses, and the next few read it.
constexpr LaunchNumber kGraceLaunches = 8;

}  // namespace

void PagesInUse::claim(std::span<const Extent> extents, LaunchNumber number) {
  for (const Extent& extent : extents) {
    for (const PageId page : pages::pages_in(extent, page_bytes_)) {
      claimed_by_[page] = number;
    }
  }
}

void PagesInUse::note_escape(Extent block) {
  for (const PageId page : pages::pages_in(block, page_bytes_)) {
    escaped_[page].insert(block.start);
  }
}

bool PagesInUse::is_unclaimed(PageId page, LaunchNumber finished) {
  if (all_claimed_by_ > finished) return false;
  const auto claim = claimed_by_.find(page);
  if (claim != claimed_by_.end() && claim->second + kGraceLaunches > finished) return false;
  const auto blocks = escaped_.find(page);
  if (blocks == escaped_.end()) return true;
  std::set<std::uint64_t>& starts = blocks->second;
  starts.erase(starts.begin(), std::ranges::find_if(starts, has_escaped));
  if (!starts.empty()) return false;
  escaped_.erase(blocks);
  return true;
}

void PagesInUse::take_off(const Moves& moves) {
  in_flight_.insert(moves.in.begin(), moves.in.end());
  in_flight_.insert(moves.out.begin(), moves.out.end());
}

bool PagesInUse::is_any_in_flight(std::span<const Extent> extents) const {
  return std::ranges::any_of(extents, [this](const Extent& extent) {
    const auto page = in_flight_.lower_bound(pages::page_at(extent.start, page_bytes_));
    return page != in_flight_.end() && start_of(*page) < extent.end;
  });
}

}  // namespace moorage::paging
