#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "memory/pool/heap/page_heap.hpp"
#include "memory/pool/order/lane_table.hpp"

// Memory is *stranded* when it is free but lies in a page that a live block also touches. These
// count and move it in parts of kSmallestPage bytes. All need the pool's mutex.
namespace moorage::pool {

/// Turns a whole page that is not pinned into a split one with only these extents, of which there
/// is at least one. False if the page is still whole. It waits for a copy.
using Splitter = std::function<bool(std::uint64_t page, const std::vector<Extent>& kept)>;

/// Free parts that have been taken out of their lane, so that no block is placed there.
struct SetAside {
  Lane* lane = nullptr;
  SizeClass size_class = SizeClass::large;
  FreePages parts;

  /// The lane must have kept some other memory meanwhile.
  void put_back() const { lane->add_pages(size_class, parts, parts.epoch, true, true); }
};
[[nodiscard]] std::vector<SetAside> set_aside(Lane& lane, const ExtentSet& bounds);

/// On the GPU, outside open arenas, and in pages that are split or could be.
[[nodiscard]] std::uint64_t stranded_bytes(LaneTable& lanes, const PageTable& table);
/// Splits the whole pages that strand most, until they have lost `bytes`. No work may be queued.
/// `split` may let the mutex go.
void shed_stranded(LaneTable& lanes, const PageTable& table, std::uint64_t bytes,
                   const Splitter& split);

}  // namespace moorage::pool
