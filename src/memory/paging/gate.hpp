#pragma once

#include <cstdint>

#include "base/mutex.hpp"

namespace moorage::paging {

/// What each call that queues work passes on its way to the driver, while any pool is paging. There
/// is one for the process, since work on one GPU may use the pages of another. Thread-safe.
class Gate {
 public:
  /// Waits while it is closed.
  void enter();
  void leave();

  /// While one lives, no call enters. Those that are inside go on.
  class Closed {
   public:
    explicit Closed(Gate& gate);
    Closed(const Closed&) = delete;
    Closed& operator=(const Closed&) = delete;
    ~Closed();

   private:
    Gate& gate_;
  };
  /// This thread does not count: it is inside only while it makes room for a call that failed.
  [[nodiscard]] bool is_empty();
  [[nodiscard]] std::uint64_t entries();

 private:
  Mutex<Rank::leaf> mutex_;
  Condition opened_;
  unsigned inside_ = 0;
  unsigned closers_ = 0;
  std::uint64_t entries_ = 0;
};

/// Never destroyed.
[[nodiscard]] Gate& gate();

}  // namespace moorage::paging
