#include "memory/paging/block_classifier.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/bytes.hpp"

namespace moorage::paging {
namespace {

/// Blocks under one part in this many of a page are too many to remember.
constexpr std::uint64_t kSmallShare = 8;
/// A block of one part in this many of the capacity is too large to move whole for each slice.
constexpr std::uint64_t kHugeShare = 4;
constexpr std::uint64_t kDeathsRemembered = 4096;
constexpr std::size_t kMostSlicings = 256;
constexpr std::size_t kMostSlices = 1 << 14;
constexpr std::size_t kFewestTiles = 8;

/// Whether it may be no address at all, but two 32-bit arguments side by side. The driver puts a
/// pool at addresses as low as 0x300000000, so the pair (4, 4) lies in any large block there.
bool may_be_two_numbers(std::uint64_t word) {
  const auto low = static_cast<std::uint32_t>(word);
  return low < 1_MiB || low == std::bit_cast<std::uint32_t>(1.0F);
}

}  // namespace

Footprint BlockClassifier::footprint(const Launch& launch, std::span<const Mention> mentions) {
  Footprint footprint;
  for (const Mention& mention : mentions) {
    const Extent extent = mention.block;
    Block* block =
        extent.size() >= page_bytes_ / kSmallShare ? &note(mention, launch.step) : nullptr;
    if (block != nullptr && extent.size() >= capacity_ / kHugeShare) {
      add_slice(*block, launch, mention, footprint);
    } else {
      footprint.touches.push_back({extent, 1, block != nullptr && block->is_lasting});
      footprint.claims.push_back(extent);
    }
  }
  auto& touches = footprint.touches;
  std::ranges::sort(touches, {}, [](const Touch& touch) {
    return std::pair{touch.extent.start, touch.extent.end};
  });
  touches.erase(std::ranges::unique(touches, {}, &Touch::extent).begin(), touches.end());
  return footprint;
}

BlockClassifier::Block& BlockClassifier::note(const Mention& mention, std::uint64_t step) {
  const auto [start, end] = mention.block;
  auto found = blocks_.find(start);
  if (found == blocks_.end() || mention.is_first || found->second.end != end) {
    auto old = blocks_.upper_bound(start);
    if (old != blocks_.begin() && std::prev(old)->second.end > start) --old;
    for (; old != blocks_.end() && old->first < end; old = blocks_.erase(old))
      note_death(old->second);
    found = blocks_.emplace(start, Block{.end = end, .first_step = step}).first;
  }
  Block& block = found->second;
  block.last_step = step;
  block.is_lasting =
      block.is_lasting || step - block.first_step > std::max(longest_life_, longest_life_before_);
  return block;
}

void BlockClassifier::note_death(const Block& block) {
  if (++deaths_ % kDeathsRemembered == 0) longest_life_before_ = std::exchange(longest_life_, 0);
  longest_life_ = std::max(longest_life_, block.last_step - block.first_step);
}

/// An address gives the block but not the extent. A slice is guessed to end where the same argument
/// of the same kernel starts another. A wrong guess makes the kernel slow. A wrong claim could stop
/// the job, so the whole block is claimed until the slices are seen to tile it.
void BlockClassifier::add_slice(Block& block, const Launch& launch, const Mention& mention,
                                Footprint& footprint) const {
  if (block.slicings.size() == kMostSlicings) block.slicings.clear();
  Slicing& slicing = block.slicings[mixed(launch.kernel, mention.word)];
  if (slicing.starts.size() == kMostSlices) slicing = {};
  if (slicing.starts.empty()) slicing.scalars = launch.scalars;
  slicing.scalars_vary = slicing.scalars_vary || slicing.scalars != launch.scalars;
  const auto [start, is_new] = slicing.starts.insert(mention.address);
  if (is_new) slicing.tile = tile_of(slicing, mention.block);

  std::uint64_t gap = 0;
  if (std::next(start) != slicing.starts.end()) {
    gap = *std::next(start) - *start;
  } else if (start != slicing.starts.begin()) {
    gap = *start - *std::prev(start);
  }
  const Extent whole = mention.block;
  std::uint64_t tile = slicing.scalars_vary ? 0 : slicing.tile;
  if (tile > 0) {
    block.tile = tile;
    block.tile_phase = *start % tile;
  }
  // Closer addresses are those of columns, each of which runs through the whole block.
  const bool is_slice = gap >= page_bytes_ / kSmallShare;
  if (is_slice) block.gap = gap;

  if (is_slice) {
    footprint.touches.push_back({{*start, std::min(*start + gap, whole.end)}, 1, block.is_lasting});
  } else if (block.gap > 0 && *start - whole.start >= block.gap && may_be_two_numbers(*start)) {
    if (block.tile > 0 && *start % block.tile != block.tile_phase) return;
    tile = block.tile;
  } else {
    footprint.touches.push_back({whole, 1, block.is_lasting});
  }
  // A stencil reads some of its neighbours.
  if (is_slice && tile > 0 && *start + tile < whole.end) {
    footprint.next_slices.push_back({*start + tile, std::min(*start + 2 * tile, whole.end)});
  }
  footprint.claims.push_back(tile == 0 ? whole
                                       : Extent{*start - std::min(tile, *start - whole.start),
                                                std::min(*start + 2 * tile, whole.end)});
}

std::uint64_t BlockClassifier::tile_of(const Slicing& slicing, Extent block) const {
  const std::set<std::uint64_t>& starts = slicing.starts;
  if (starts.size() < kFewestTiles) return 0;
  const std::uint64_t first = *starts.begin();
  const std::uint64_t tile = *std::next(starts.begin()) - first;
  const auto is_uneven = [tile](std::uint64_t one, std::uint64_t next) {
    return next - one != tile;
  };
  const bool tiles = tile >= page_bytes_ / kSmallShare && first - block.start <= tile &&
                     block.end - *starts.rbegin() <= 2 * tile &&
                     std::ranges::adjacent_find(starts, is_uneven) == starts.end();
  return tiles ? tile : 0;
}

}  // namespace moorage::paging
