#pragma once

#include <atomic>
#include <cstdint>

namespace moorage::pool {

enum class ProcessState : std::uint8_t {
  running,
  exiting,  ///< The driver may be gone already.
  forked,   ///< CUDA does not survive fork, and the pool's locks may be held by lost threads.
};

inline constinit std::atomic<ProcessState> process_state_flag{ProcessState::running};

[[nodiscard]] inline ProcessState process_state() {
  return process_state_flag.load(std::memory_order_relaxed);
}

/// Call after CUDA has started, so that our exit handler runs before the driver's own.
void watch_process_state();

}  // namespace moorage::pool
