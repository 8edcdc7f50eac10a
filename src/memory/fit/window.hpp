#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "memory/fit/extent_set.hpp"

namespace moorage::pool {

/// Addresses that a new block could cover.
struct Piece {
  Extent extent;
  bool backed = true;  ///< If not, it is whole pages with no memory behind them.
  bool joins = true;   ///< Whether a block may run into it from the addresses before it.
};

struct Window {
  Extent extent;
  std::uint64_t missing_bytes = 0;  ///< The unbacked pages that it touches.
};

/// The place for `size` bytes that needs the fewest new pages; among equals, the one in the
/// shortest run of adjacent pieces, then the lowest. Pieces must not overlap.
[[nodiscard]] std::optional<Window> find_window(std::vector<Piece> pieces, std::uint64_t size,
                                                std::uint64_t page_bytes);

}  // namespace moorage::pool
