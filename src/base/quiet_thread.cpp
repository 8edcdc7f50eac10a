#include "base/quiet_thread.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <memory>

#include "base/bell.hpp"

namespace moorage {
namespace {

constexpr std::chrono::milliseconds kWatchPeriod{100};

struct Watcher {
  Bell has_action;
  Bell has_finished;
  std::atomic<void (*)()> action{nullptr};  ///< Null again once it has returned.
  std::atomic<bool> is_exiting{false};      ///< The thread itself has called `exit`.
};

// A forked child has none of the threads.
constinit std::atomic<Watcher*> the_watcher{nullptr};
constinit std::atomic<std::uint64_t> threads_begun{0};
constinit std::atomic<std::uint64_t> threads_ended{0};
constinit thread_local bool is_quiet = false;

/// For the program's exit handlers: the signal mask of the thread that loaded us.
constinit sigset_t programs_mask{};
[[gnu::constructor]] void note_mask() { pthread_sigmask(SIG_SETMASK, nullptr, &programs_mask); }

void forget_threads() {
  the_watcher = nullptr;
  threads_begun = threads_ended = 0;
}

/// It opens no file: the program may be counting on the number of its next one.
bool is_program_over() {
  // Linux takes this link away when the main thread ends, but goes on counting that thread.
  char target = 0;
  if (readlink("/proc/self/exe", &target, 1) >= 0 || errno != ENOENT) return false;
  // Only those are counted that live throughout the look, so a doubt ends nothing.
  const std::uint64_t begun = threads_begun;
  struct stat tasks{};
  if (stat("/proc/self/task", &tasks) != 0) return false;
  constexpr std::uint64_t kLinksOfAFolder = 2;
  return tasks.st_nlink + threads_ended == kLinksOfAFolder + 1 + begun;
}

[[noreturn]] void watch_program(Watcher& self) {
  pthread_setname_np(pthread_self(), "moorage-exit");
  for (const QuietThread counted; !is_program_over();) {
    if (!self.has_action.wait(kWatchPeriod)) continue;
    self.action.load()();
    self.action = nullptr;
    self.has_finished.ring();
  }
  self.is_exiting = true;
  pthread_sigmask(SIG_SETMASK, &programs_mask, nullptr);
  std::exit(0);
}

}  // namespace

QuietThread::QuietThread() {
  is_quiet = true;
  ++threads_begun;
}

QuietThread::~QuietThread() {
  ++threads_ended;
  is_quiet = false;
}

bool QuietThread::is_this_one() { return is_quiet; }

void QuietThread::watch() {
  if (the_watcher.load() != nullptr) return;
  [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, forget_threads);
  auto fresh = std::make_unique<Watcher>();
  Watcher* none = nullptr;
  if (!the_watcher.compare_exchange_strong(none, fresh.get())) return;
  Watcher& watcher = *fresh.release();  // Another thread may be using it already.
  try {
    std::thread{watch_program, std::ref(watcher)}.detach();
  } catch (...) {
    the_watcher = nullptr;
    throw;
  }
}

void run_aside(void (*action)(), std::chrono::milliseconds patience) {
  Watcher* watcher = the_watcher;
  if (watcher == nullptr) return;
  if (watcher->is_exiting) {
    action();
    return;
  }
  // An earlier action that has not returned never will.
  if (void (*none)() = nullptr; !watcher->action.compare_exchange_strong(none, action)) return;
  watcher->has_action.ring();
  while (watcher->has_finished.wait(patience) && watcher->action.load() != nullptr) {
  }
}

}  // namespace moorage
