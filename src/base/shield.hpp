#pragma once

#include <pthread.h>

#include <cerrno>

namespace moorage {

/// Held around our work on a thread of the program. The thread cannot be cancelled meanwhile, since
/// that would unwind through locks and `noexcept` frames, and it gets its `errno` back.
class Shield {
 public:
  Shield() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state_); }
  Shield(const Shield&) = delete;
  Shield& operator=(const Shield&) = delete;
  ~Shield() {
    pthread_setcancelstate(cancel_state_, nullptr);
    errno = errno_;
  }

 private:
  int errno_ = errno;
  int cancel_state_ = 0;
};

}  // namespace moorage
