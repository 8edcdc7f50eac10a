#include "pool/process_state.hpp"

#include <pthread.h>

#include <cstdlib>
#include <mutex>

namespace moorage::pool {

void watch_process_state() {
  static std::once_flag once;
  std::call_once(once, [] {
    pthread_atfork(nullptr, nullptr, [] { process_state_flag = ProcessState::forked; });
    std::atexit([] {
      if (process_state() == ProcessState::running) process_state_flag = ProcessState::exiting;
    });
  });
}

}  // namespace moorage::pool
