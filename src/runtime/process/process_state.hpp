#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>

#include "base/shield.hpp"
#include "base/signals_blocked.hpp"

// The driver shuts down in an exit handler that `cuInit` registers. The program's newer handlers,
// and its other threads, can use the GPU until then, and so they can use the pool.

namespace moorage::runtime {

enum class ProcessState : std::uint8_t {
  running,
  exiting,    ///< Our threads have left the driver, which may be gone already.
  abandoned,  ///< A signal handler has called exit on a thread that may hold the pool's locks.
  forked,     ///< CUDA does not survive fork, and the pool's locks may be held by lost threads.
};

inline constinit std::atomic<ProcessState> process_state_flag{ProcessState::running};

[[nodiscard]] inline ProcessState process_state() {
  return process_state_flag.load(std::memory_order_relaxed);
}

/// Asks the driver, if the process is exiting.
[[nodiscard]] bool has_driver_ended() noexcept;

[[nodiscard]] inline bool can_use_pools() {
  const ProcessState state = process_state();
  return state == ProcessState::running || (state == ProcessState::exiting && !has_driver_ended());
}

/// Call before taking any lock on the way to starting CUDA. A child that is forked from then on is
/// `forked`, unless every such attempt has failed.
void note_cuda_is_starting();
void note_cuda_failed_to_start();
/// Our exit handler must be newer than the driver's own, so as to run before it.
void note_cuda_has_started();

/// Has `action` run as the state stops being `running` at exit, on a thread of ours. It may take
/// locks: exit does not wait for ever. Adding an action again does nothing.
void before_driver_ends(void (*action)());
/// The guard's report that this thread has called `exit`.
void exit_begins() noexcept;
/// The guard's report that the driver's exit handler is the next to run.
void driver_ends() noexcept;

/// Until CUDA starts, a forked child may use the pools, so no lock of theirs may be taken at the
/// fork. Hold this around what takes one. It must not be held around the program's own code.
class ForksHeldOff {
 public:
  ForksHeldOff();

 private:
  std::optional<Shield> shield_;
  std::optional<SignalsBlocked> blocked_;  ///< A handler that forked would wait for its own thread.
  std::unique_lock<std::mutex> lock_;
};
[[nodiscard]] inline ForksHeldOff hold_off_forks() { return {}; }

}  // namespace moorage::runtime
