#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "job/launch/process.hpp"

// What the launcher and its keeper say to each other. Both come from one build.

namespace moorage {

struct KeptWorker {
  Command command;
  Placement placement;
  int out = -1;  ///< Its standard output and error; -1 to inherit.
  int err = -1;
};

struct KeeperOrders {
  std::vector<KeptWorker> workers;
  /// The worker stays in the launcher's process group, and so may use its terminal.
  bool share_terminal = false;
  bool share_input = false;  ///< Else the workers read /dev/null.
  int open_files = 0;  ///< The workers' limit on descriptors, if the launcher has raised its own.
  int launcher = 0;    ///< Its PID.
  int requests = -1;   ///< A pipe of `SignalRequest`s. When it closes, everything is killed.
  int exits = -1;      ///< A pipe of `WorkerExit`s. It closes when no descendant is left.
  /// Signals that go on to the launcher when a worker sends them to its parent.
  std::vector<int> passed_up;

  [[nodiscard]] std::string encode() const;
  [[nodiscard]] static KeeperOrders decode(std::string_view bytes);
};

enum class Audience : int { workers, descendants };

struct SignalRequest {
  int signal = 0;
  Audience audience = Audience::descendants;
};

struct WorkerExit {
  unsigned worker = 0;
  int wait_status = 0;
};

}  // namespace moorage
