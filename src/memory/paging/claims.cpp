#include "memory/paging/claims.hpp"

#include <algorithm>

#include "memory/paging/sighting.hpp"

namespace moorage::paging {
namespace {

/// A claim outlasts its launch by this many more. Libraries have one kernel write a table of its
/// operands' addresses, and the next few read it.
constexpr Ticket kGraceLaunches = 8;

}  // namespace

void Claims::claim(std::span<const Extent> extents, Ticket ticket) {
  for (const Extent& extent : extents) {
    for (PageId page = round_down(extent.start, page_bytes_); page < extent.end;
         page += page_bytes_) {
      claimed_by_[page] = ticket;
    }
  }
}

void Claims::note_escape(Extent block) {
  for (PageId page = round_down(block.start, page_bytes_); page < block.end; page += page_bytes_) {
    escaped_[page].insert(block.start);
  }
}

bool Claims::is_unclaimed(PageId page, Ticket finished) {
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

void Claims::take_off(const Moves& moves) {
  in_flight_.insert(moves.in.begin(), moves.in.end());
  in_flight_.insert(moves.out.begin(), moves.out.end());
}

bool Claims::is_any_in_flight(std::span<const Extent> extents) const {
  return std::ranges::any_of(extents, [this](const Extent& extent) {
    const auto page = in_flight_.lower_bound(round_down(extent.start, page_bytes_));
    return page != in_flight_.end() && *page < extent.end;
  });
}

}  // namespace moorage::paging
