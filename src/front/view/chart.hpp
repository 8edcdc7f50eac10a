#pragma once

#include <string>
#include <vector>

#include "front/view/run.hpp"

namespace moorage::view {

/// Gives each library of a run one colour, and one place in every stack.
class Palette {
 public:
  explicit Palette(const Run& run);

  /// Bottom first.
  [[nodiscard]] const std::vector<std::string>& libraries() const { return libraries_; }
  /// A class of report.css.
  [[nodiscard]] std::string class_of(const std::string& library) const;

 private:
  std::vector<std::string> libraries_;
};

/// "2.5 s", "4 min 10 s", "13 h 5 min".
[[nodiscard]] std::string format_seconds(double seconds);

/// An SVG element with a pool's memory from second 0 to `duration`. It holds no text of the user's.
[[nodiscard]] std::string memory_chart(const Series& series, double duration,
                                       const Palette& palette);

}  // namespace moorage::view
