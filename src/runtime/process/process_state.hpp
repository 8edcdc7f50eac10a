#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

namespace moorage::runtime {

enum class ProcessState : std::uint8_t {
  running,
  exiting,  ///< The driver may be gone already.
  forked,   ///< CUDA does not survive fork, and the pool's locks may be held by lost threads.
};

inline constinit std::atomic<ProcessState> process_state_flag{ProcessState::running};

[[nodiscard]] inline ProcessState process_state() {
  return process_state_flag.load(std::memory_order_relaxed);
}

/// Call before taking any lock on the way to starting CUDA. A child that is forked from then on is
/// `forked`, unless every such attempt has failed.
void note_cuda_is_starting();
void note_cuda_failed_to_start();
/// Our exit handler must be newer than the driver's own, so as to run before it.
void note_cuda_has_started();

/// Until CUDA starts, a forked child may use the pools, so no lock of theirs may be taken at the
/// fork. Hold this around what takes one. It must not be held around the program's own code.
[[nodiscard]] std::unique_lock<std::mutex> hold_off_forks();

}  // namespace moorage::runtime
