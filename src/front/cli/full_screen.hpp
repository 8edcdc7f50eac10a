#pragma once

#include <termios.h>

#include <chrono>
#include <optional>
#include <string>
#include <string_view>

#include "front/view/workers.hpp"
#include "job/launch/signal_tap.hpp"

namespace moorage::cli {

/// Takes over the terminal, and gives it back as it was: at the end, and while suspended.
class FullScreen {
 public:
  /// Whether standard output is a terminal that can be redrawn.
  [[nodiscard]] static bool is_possible();

  FullScreen();
  FullScreen(const FullScreen&) = delete;
  FullScreen& operator=(const FullScreen&) = delete;
  ~FullScreen() { leave(); }

  /// As it is now.
  [[nodiscard]] static view::Screen screen();
  static void show(std::string_view lines);

  struct Input {
    std::string keys;
    std::optional<int> exit_status;  ///< Set after a signal to stop, or if the keyboard has gone.
  };
  /// Returns early if a key is pressed or the terminal changes.
  [[nodiscard]] Input wait(std::chrono::milliseconds delay);

 private:
  void enter();
  void leave();

  SignalTap signals_;
  std::optional<termios> keyboard_;  ///< Its settings before, if standard input is one.
};

}  // namespace moorage::cli
