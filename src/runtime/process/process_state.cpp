#include "runtime/process/process_state.hpp"

#include <pthread.h>

#include <cstdlib>

#include "memory/paging/watcher.hpp"
#include "runtime/ipc/exports.hpp"

namespace moorage::runtime {
namespace {

constinit std::mutex fork_mutex;
constinit std::atomic<std::uint64_t> cuda_starts{0};

[[gnu::constructor]] void watch_forks() {
  pthread_atfork([] { fork_mutex.lock(); }, [] { fork_mutex.unlock(); },
                 [] {
                   fork_mutex.unlock();
                   if (cuda_starts > 0) process_state_flag = ProcessState::forked;
                 });
}

}  // namespace

void note_cuda_is_starting() { ++cuda_starts; }

void note_cuda_failed_to_start() { --cuda_starts; }

void note_cuda_has_started() {
  static std::once_flag once;
  std::call_once(once, [] {
    std::atexit([] {
      if (process_state() != ProcessState::running) return;
      process_state_flag = ProcessState::exiting;
      paging::stop_pagers();
      peers::stop_serving_exports();
    });
  });
}

std::unique_lock<std::mutex> hold_off_forks() {
  return cuda_starts > 0 ? std::unique_lock<std::mutex>{} : std::unique_lock{fork_mutex};
}

}  // namespace moorage::runtime
