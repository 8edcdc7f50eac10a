#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "job/launch/console.hpp"

namespace moorage {

/// Passes one stream of one worker to a console: untouched if there is no tag, else in whole,
/// tagged lines. Off a terminal, each state of a progress bar is a line of its own.
class Relay {
 public:
  /// `writer` is unique among the console's relays.
  Relay(Console& console, unsigned writer, std::string tag)
      : console_{&console}, writer_{writer}, tag_{std::move(tag)} {}

  void take(std::string_view bytes);
  /// The stream has ended, so an unfinished line is passed on as it is.
  void finish();

 private:
  void end_frame();
  void end_line();

  Console* console_;
  unsigned writer_;
  std::string tag_;
  std::string line_;   // Since the last line feed or carriage return.
  std::string frame_;  // What the last carriage return left on this line.
};

/// The end of a worker's output, for the summary of a failure.
class Tail {
 public:
  void take(std::string_view bytes);
  /// The last few lines that are not blank, without colours and safe to print.
  [[nodiscard]] std::vector<std::string> lines() const;

 private:
  std::string bytes_;
};

}  // namespace moorage
