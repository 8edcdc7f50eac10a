#pragma once

#include <sys/types.h>

#include <cstdint>
#include <vector>

namespace moorage {

/// A PID and a start time together name one process for good.
struct ProcessIdentity {
  pid_t pid = 0;
  pid_t parent = 0;
  pid_t group = 0;
  std::uint64_t started = 0;
};

/// Every process below the caller; none if /proc does not show the caller's PID namespace.
[[nodiscard]] std::vector<ProcessIdentity> find_descendants();
/// Does nothing if the process has gone, even if another has taken its PID.
void signal_if_same(const ProcessIdentity& process, int signal);

}  // namespace moorage
