#pragma once

#include <chrono>

#include "memory/pool/reclaimer.hpp"

namespace moorage::pool {

/// A wait for freed memory that has an end. It polls, and so it sees whichever comes first of a
/// fence and the streams' marks, any of which may be behind work that never finishes. It needs the
/// pool's mutex and a Device::Scope.
class Vigil {
 public:
  using Clock = std::chrono::steady_clock;

  /// For a caller that has a better way than to wait, or little to gain.
  static constexpr std::chrono::milliseconds kBrief{250};
  /// For a call that fails otherwise, and that the driver would have failed at once.
  static constexpr std::chrono::seconds kLong{5};
  /// For memory that the driver would have given without a wait.
  static constexpr std::chrono::seconds kOwed{60};

  /// It also waits for the epoch `wanted`, even if no freed page does.
  Vigil(Reclaimer& reclaimer, const Reclaimer::Asker& asker, Epoch wanted = Epoch::none)
      : reclaimer_{reclaimer}, asker_{asker}, wanted_{wanted} {}

  /// Lets the mutex go for a moment. False if no more memory can come, or if the vigil has lasted
  /// for `patience`.
  [[nodiscard]] bool nap(Clock::duration patience, PoolLock& lock);
  [[nodiscard]] Clock::duration age() const { return Clock::now() - began_; }

 private:
  /// False if no fence is on its way, and none will be.
  [[nodiscard]] bool await_fence();

  Reclaimer& reclaimer_;
  Reclaimer::Asker asker_;
  Epoch wanted_;
  Clock::time_point began_ = Clock::now();
  int fences_ = 0;
  bool has_napped_ = false;
};

}  // namespace moorage::pool
