#pragma once

#include "base/mutex.hpp"
#include "memory/pages/range_lock.hpp"

namespace moorage::pool {

using PoolMutex = Mutex<Rank::pool>;

/// The pool's mutex, held by a caller that lets it go to wait for the GPU or another process. Any
/// pointer to a lane that has no block of the caller's is stale after that.
class PoolLock {
 public:
  /// With `still`, no page is in flight while the mutex is held. Those that are land first.
  explicit PoolLock(PoolMutex& mutex, pages::RangeLock* still = nullptr)
      : marks_{still}, lock_{mutex, std::defer_lock} {
    lock();
  }

  void lock() {
    if (marks_ != nullptr) still_ = marks_->hold_still(pages::kEverywhere);
    lock_.lock();
  }
  void unlock() {
    lock_.unlock();
    still_.reset();
  }
  /// From now on as if it had been made with `marks`. False if it was so already.
  bool hold_pages_still(pages::RangeLock& marks) {
    if (std::exchange(marks_, &marks) != nullptr) return false;
    unlock();
    lock();
    return true;
  }

 private:
  pages::RangeLock* marks_;
  pages::RangeLock::Mark still_;
  std::unique_lock<PoolMutex> lock_;
};

/// Lets the pool's mutex go for as long as it lives.
class Unlocked {
 public:
  explicit Unlocked(PoolLock& lock) : lock_{lock} { lock_.unlock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() { lock_.lock(); }  // NOLINT(bugprone-exception-escape): it is ours, and unlocked.

 private:
  PoolLock& lock_;
};

}  // namespace moorage::pool
