#pragma once

#include <functional>

#include "memory/sharing/lender.hpp"
#include "memory/sharing/settings.hpp"

namespace moorage::peers {

/// What a shared pool does unasked: it sleeps when idle, fetches its pages, and takes back what it
/// has lent. One chore runs at a time, on a thread of its own. Never destroyed.
class Chores {
 public:
  /// `borrow_to_come_home` asks for room for so many bytes of host pages. True if it got any.
  Chores(pool::Pool& pool, const SharingSettings& settings, OwnCard& card, Activity& activity,
         Borrower& borrower, Lender& lender, std::function<bool(std::uint64_t)> borrow_to_come_home)
      : pool_{pool},
        settings_{settings},
        card_{card},
        activity_{activity},
        borrower_{borrower},
        lender_{lender},
        borrow_to_come_home_{std::move(borrow_to_come_home)} {}

  /// One thread calls it, at each `kTick`. It does not wait.
  void start_if_due(const Holdings& now);
  /// Any thread may call it.
  void put_off_fetching();

 private:
  void sleep_if_idle();
  void sleep_deeply_if_idle();
  void fetch_pages();
  void take_back();

  pool::Pool& pool_;
  const SharingSettings& settings_;
  OwnCard& card_;
  Activity& activity_;
  Borrower& borrower_;
  Lender& lender_;
  const std::function<bool(std::uint64_t)> borrow_to_come_home_;

  std::atomic<Clock::time_point> next_fetch_{};
  std::atomic<bool> is_busy_{false};
  // While that is set, only the chore uses these.
  Clock::time_point next_sleep_;
  Clock::time_point next_take_back_;
  bool has_told_of_sleep_ = false;
  Clock::time_point refused_after_;  ///< The last work before a deep sleep was refused.
  bool has_told_of_deep_sleep_ = false;
};

}  // namespace moorage::peers
