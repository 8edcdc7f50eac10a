#pragma once

#include "driver/gpu/copy_stream.hpp"
#include "memory/pages/space.hpp"

// Memory that is larger than a page, in one piece or in several. Every call needs a Device::Scope.
namespace moorage::pages {

/// Takes `bytes` in pieces of at most `piece_bytes`, from each of `stores` until it is full.
/// Nothing if they all are.
[[nodiscard]] std::vector<Memory> take_pieces(Space& space, std::uint64_t bytes,
                                              std::uint64_t piece_bytes,
                                              std::span<const Store> stores);

/// The backings of pieces that lie one after another from `start`.
[[nodiscard]] std::vector<Backing> lay_out(std::span<const Memory> pieces, std::uint64_t start,
                                           Area& area);

/// Puts new pieces in the place of `before`, with its data. That is one area's memory with no gap,
/// it is in flight, and no work is queued. If it fails, nothing has changed.
[[nodiscard]] bool recut(Space& space, std::span<const Backing> before, std::uint64_t piece_bytes,
                         Store to, gpu::CopyStream& stream);

}  // namespace moorage::pages
