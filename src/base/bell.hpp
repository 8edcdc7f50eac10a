#pragma once

#include <semaphore.h>

#include <cerrno>
#include <chrono>

namespace moorage {

/// Wakes one wait for each ring. Unlike a condition variable it takes no lock, so it can be used by
/// an exit that was called from a signal handler.
class Bell {
 public:
  Bell() { sem_init(&semaphore_, 0, 0); }
  void ring() { sem_post(&semaphore_); }
  /// Whether it rang in time.
  bool wait(std::chrono::steady_clock::duration patience) {
    using namespace std::chrono_literals;
    const std::chrono::nanoseconds end =
        (std::chrono::steady_clock::now() + patience).time_since_epoch();
    const timespec deadline{.tv_sec = end / 1s, .tv_nsec = (end % 1s).count()};
    while (sem_clockwait(&semaphore_, CLOCK_MONOTONIC, &deadline) != 0) {
      if (errno != EINTR) return false;
    }
    return true;
  }

 private:
  sem_t semaphore_{};
};

}  // namespace moorage
