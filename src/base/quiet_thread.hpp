#pragma once

#include <chrono>
#include <thread>
#include <utility>

#include "base/signals_blocked.hpp"

// Our own threads. They take no signal, and do not keep a process alive: a further one watches for
// the end of the program's last thread, and then calls `exit` as the C library would have.

namespace moorage {

/// Counts the thread that makes it as one of ours, for as long as it lives.
class QuietThread {
 public:
  QuietThread();
  QuietThread(const QuietThread&) = delete;
  QuietThread& operator=(const QuietThread&) = delete;
  ~QuietThread();

  [[nodiscard]] static bool is_this_one();
  /// Starts the watching thread if this process has none. Signals must be blocked.
  static void watch();
};

/// Starts a detached thread. Throws `std::system_error`.
template <typename Work>
void start_quiet_thread(Work work) {
  const SignalsBlocked blocked;
  QuietThread::watch();
  std::thread{[work = std::move(work)]() mutable {
    const QuietThread counted;
    work();
  }}.detach();
}

/// For exit handlers: has the watching thread run `action`, and waits for `patience` at most. Exit
/// may have been called from a signal handler, on a thread that holds a lock which `action` needs.
/// In a process with no thread of ours it does nothing.
void run_aside(void (*action)(), std::chrono::milliseconds patience);

}  // namespace moorage
