#pragma once

#include <termios.h>

#include <chrono>
#include <optional>
#include <string_view>

#include "launch/signal_tap.hpp"
#include "view/workers.hpp"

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
  /// Returns early if the terminal changes. Gives an exit status if the user wants to stop.
  [[nodiscard]] std::optional<int> wait(std::chrono::milliseconds delay);

 private:
  void enter();
  void leave();

  SignalTap signals_;
  std::optional<termios> keyboard_;  ///< Its settings before, if standard input is one.
};

}  // namespace moorage::cli
