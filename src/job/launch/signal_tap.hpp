#pragma once

#include <csignal>
#include <optional>
#include <utility>
#include <vector>

#include "job/launch/pipe.hpp"

namespace moorage {

struct CaughtSignal {
  int number = 0;
  bool from_terminal = false;  ///< Then it went to the whole foreground process group.
};

/// While it lives, turns the process's signals into readable events, and failed writes into errors
/// instead of signals. A process has at most one at a time. Handlers are used because a signalfd
/// would need every thread of a host program to block the signals.
class SignalTap {
 public:
  /// Signals that the process ignores, as under nohup, stay ignored.
  explicit SignalTap(const std::vector<int>& signals);
  SignalTap(const SignalTap&) = delete;
  SignalTap& operator=(const SignalTap&) = delete;
  ~SignalTap();

  [[nodiscard]] int descriptor() const { return pipe_.reader.get(); }
  /// Never blocks.
  [[nodiscard]] std::optional<CaughtSignal> next() const;

 private:
  Pipe pipe_{Pipe::Reading::never_blocks};
  std::vector<std::pair<int, struct sigaction>> previous_;
};

}  // namespace moorage
