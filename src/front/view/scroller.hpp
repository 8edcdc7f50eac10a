#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "front/view/workers.hpp"

namespace moorage::view {

/// The part of the table of `moorage top` that a terminal shows, and the keys that move it.
class Scroller {
 public:
  /// At most `screen.rows` lines, of which the last names the keys.
  [[nodiscard]] std::string draw(const Snapshot& snapshot, const Screen& screen);
  /// Takes bytes from the keyboard, in pieces of any size. Returns false if they ask to quit.
  [[nodiscard]] bool press(std::string_view keys);

 private:
  void act_on(std::string_view key);

  std::size_t first_line_ = 0;
  std::optional<bool> chosen_detail_;  ///< Until the user chooses, details are shown if they fit.
  std::string sequence_;               ///< An escape sequence that has begun.

  // As last drawn.
  std::size_t page_ = 1;
  bool detail_ = true;
};

}  // namespace moorage::view
