#pragma once

#include <sys/types.h>

#include <optional>

#include "base/descriptor.hpp"
#include "job/launch/event_loop.hpp"
#include "job/launch/process.hpp"
#include "job/launch/signal_tap.hpp"

namespace moorage {

/// Runs one command as a child, in this process's group, and stands in for it: the command gets
/// each signal once, whether it was sent to this process or to the group, and dies if this is
/// killed. The command has this process's descriptors and ignored signals.
class StandIn {
 public:
  /// Throws `Error`.
  StandIn(const Command& command, const Placement& placement);
  StandIn(const StandIn&) = delete;
  StandIn& operator=(const StandIn&) = delete;
  ~StandIn();

  /// Runs `loop` until the command has ended, and returns its status as `waitpid` gives it.
  [[nodiscard]] int wait(EventLoop& loop);

 private:
  void start_witness();
  [[nodiscard]] bool went_to_group(int signal) const;
  void take_signals();

  std::optional<SignalTap> tap_;
  pid_t command_ = 0;
  /// An idle process of the group. A signal does not say whom else it went to, so we ask this one.
  pid_t witness_ = 0;
  Descriptor to_witness_;
  bool told_to_stop_ = false;
  bool has_stopped_ = false;
  std::optional<int> wait_status_;
};

/// Ends this process by `signal`, as its command was ended, but leaves no core file of its own.
void die_by(int signal);

}  // namespace moorage
