#include "guard/primary_lock.hpp"

#include <array>
#include <ctime>

#include "guard/serving.hpp"

namespace moorage::guard {

PrimaryLock::PrimaryLock(CUdevice device, To purpose) {
  constexpr std::time_t kPatienceSeconds = 10;
  // All zeros is glibc's PTHREAD_RWLOCK_INITIALIZER.
  static constinit std::array<pthread_rwlock_t, 128> locks{};
  if (server_to_ask() == nullptr) return;
  pthread_rwlock_t* const lock = &locks[static_cast<std::size_t>(device) % locks.size()];
  timespec deadline{};
  clock_gettime(CLOCK_REALTIME, &deadline);
  deadline.tv_sec += kPatienceSeconds;
  const auto take = purpose == To::open ? pthread_rwlock_timedrdlock : pthread_rwlock_timedwrlock;
  if (take(lock, &deadline) != 0) return;
  lock_ = lock;
  shield_.emplace();
}

PrimaryLock::~PrimaryLock() {
  if (lock_ != nullptr) pthread_rwlock_unlock(lock_);
}

}  // namespace moorage::guard
