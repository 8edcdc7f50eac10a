#include "guard/loader_lock.hpp"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>

#include "base/shield.hpp"
#include "base/signals_blocked.hpp"

namespace moorage::guard {
namespace {

constexpr useconds_t kProbeNapMicroseconds = 200;
constexpr int kMostProbeNaps = 10'000;

/// Counts the files whose constructors have begun, and those known to have finished.
constinit std::atomic<unsigned> files_begun{0};
constinit std::atomic<unsigned> files_finished{0};
constinit thread_local unsigned last_begun_here = 0;

/// A thread of ours is waiting for the lock, for so many naps by now.
constinit std::atomic<bool> is_probing{false};
constinit std::atomic<int> probe_naps{0};

void* probe_loader(void* /*unused*/) {
  const unsigned begun = files_begun;
  Dl_info unused;
  dladdr(&files_begun, &unused);  // It takes the lock.
  files_finished = begun;
  probe_naps = 0;
  is_probing = false;
  return nullptr;
}

/// False if there is no thread to be had.
bool start_probe() {
  if (is_probing.exchange(true)) return true;
  const SignalsBlocked blocked;
  pthread_t thread{};
  if (pthread_create(&thread, nullptr, probe_loader, nullptr) != 0) return is_probing = false;
  pthread_detach(thread);
  return true;
}

/// The C library frees the lock in a child.
[[gnu::constructor]] void forget_constructors_at_fork() {
  pthread_atfork(nullptr, nullptr, [] {
    files_finished = files_begun.load();
    probe_naps = 0;
    is_probing = false;
  });
}

}  // namespace

void note_constructors() noexcept { last_begun_here = ++files_begun; }

bool may_ask_loader() noexcept {
  const unsigned begun = files_begun;
  // No other thread has run a constructor since this one did, so none is running one now.
  if (begun == last_begun_here) return true;
  const Shield shield;
  while (files_finished < begun && start_probe()) {
    if (probe_naps >= kMostProbeNaps) return false;
    ++probe_naps;
    usleep(kProbeNapMicroseconds);
  }
  return true;
}

}  // namespace moorage::guard
