#pragma once

#include <pthread.h>

#include <exception>

#include "base/shield.hpp"
#include "guard/monitor.hpp"

// The guard's state in this process, from loading through forks to exit.

namespace moorage::guard {

/// Made at first use, which is the process's first call to CUDA, and never destroyed.
[[nodiscard]] Monitor& monitor();
/// Null until then, and in a child forked after CUDA started.
[[nodiscard]] Monitor* working_monitor() noexcept;

/// Whether CUDA started in this very process.
[[nodiscard]] bool has_started() noexcept;
/// `usable` is false if CUDA started and found no device.
void note_start(bool usable) noexcept;

/// Whether this process was forked after CUDA started.
[[nodiscard]] bool is_broken_by_fork() noexcept;
/// Passes on a driver call's result, and notes a failure that is due to a fork.
CUresult note_result(CUresult result) noexcept;

void note_load() noexcept;
/// The thread has called `exit`, perhaps from a signal handler that interrupted a call to the
/// driver or the pool. The exit handlers' calls are the program's own.
void note_exit_call() noexcept;
void note_exit() noexcept;

/// Does the guard's own work inside somebody else's call, without a trace: `errno` is kept, the
/// thread cannot be cancelled meanwhile, and running out of host memory loses only the note.
template <typename Work>
void quietly(Work work) noexcept {
  const Shield shield;
  try {
    work();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): see above.
  }
}

}  // namespace moorage::guard
