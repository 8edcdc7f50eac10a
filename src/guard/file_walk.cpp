#include "guard/file_walk.hpp"

#include <pthread.h>
#include <unistd.h>

#include <atomic>

#include "base/shield.hpp"

namespace moorage::guard {
namespace {

constexpr useconds_t kNapMicroseconds = 100;
constexpr int kMostNaps = 5000;

constinit std::atomic<int> walking_threads{0};
constinit std::atomic<int> forking_threads{0};
constinit thread_local bool is_walking = false;
constinit thread_local bool is_forking = false;

void nap() {
  const Shield shield;
  usleep(kNapMicroseconds);
}

class WalkersTurn {
 public:
  WalkersTurn() {
    ++walking_threads;
    for (int naps = 0; forking_threads > 0 && !is_forking && naps < kMostNaps; ++naps) {
      --walking_threads;
      nap();
      ++walking_threads;
    }
    is_walking = true;
  }
  WalkersTurn(const WalkersTurn&) = delete;
  WalkersTurn& operator=(const WalkersTurn&) = delete;
  ~WalkersTurn() {
    is_walking = false;
    --walking_threads;
  }
};

void begin_forkers_turn() {
  is_forking = true;
  ++forking_threads;
  for (int naps = 0; walking_threads > 0 && !is_walking && naps < kMostNaps; ++naps) nap();
}

void end_turn_in_parent() {
  is_forking = false;
  --forking_threads;
}

void end_turn_in_child() {
  is_forking = false;
  forking_threads = 0;
  walking_threads = is_walking ? 1 : 0;
}

[[gnu::constructor]] void take_turns_with_forks() {
  pthread_atfork(begin_forkers_turn, end_turn_in_parent, end_turn_in_child);
}

}  // namespace

void walk_files(int (*visit)(dl_phdr_info*, std::size_t, void*), void* data) {
  if (is_walking) {
    dl_iterate_phdr(visit, data);
    return;
  }
  const WalkersTurn turn;
  dl_iterate_phdr(visit, data);
}

}  // namespace moorage::guard
