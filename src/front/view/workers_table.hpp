#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "front/view/workers.hpp"

// The table of `moorage top` as lines, before it is fitted to a screen.

namespace moorage::view {

struct Line {
  std::string text;        ///< Printable.
  std::string_view style;  ///< The parameter of a terminal's colour sequence; may be empty.
  bool is_heading = false;
};

/// Without `detail`, each GPU and each worker takes one line.
[[nodiscard]] std::vector<Line> table_lines(const Snapshot& snapshot, std::size_t columns,
                                            bool detail);
/// Each line cut to the screen's width, coloured if it allows, and ended.
[[nodiscard]] std::string paint(const std::vector<Line>& lines, const Screen& screen);

}  // namespace moorage::view
