#pragma once

#include <atomic>
#include <mutex>

#include "memory/sharing/activity.hpp"
#include "memory/sharing/borrower.hpp"

namespace moorage::peers {

/// Gives a pool's memory to the neighbours that ask for it. Thread-safe.
class Lender {
 public:
  /// `borrower` is the same pool's.
  Lender(pool::Pool& pool, Activity& activity, Borrower& borrower)
      : pool_{pool}, activity_{activity}, borrower_{borrower} {}

  [[nodiscard]] Answer lend_idle(const PeerRequest& request);
  /// `own` are the pool's holdings now.
  [[nodiscard]] Answer lend_live(const PeerRequest& request, const Holdings& own);
  [[nodiscard]] Answer lend_host(const PeerRequest& request);

  /// A busy program would take back what it has lent before the asker could have it. So for a
  /// moment it takes no device pages. This ends that when it is time.
  void end_standing_back();
  /// When it last gave up live pages; the far future while it is doing so.
  [[nodiscard]] Clock::time_point lent_at() const { return lent_at_; }

 private:
  std::uint64_t return_idle(std::uint64_t bytes);
  [[nodiscard]] std::uint64_t held() const { return pool_.budget().taken(pages::Store::device); }

  pool::Pool& pool_;
  Activity& activity_;
  Borrower& borrower_;
  std::timed_mutex waiting_;  ///< So that work which never ends holds up one thread, not many.
  std::mutex moving_;         ///< Held while live pages are being lent.
  std::atomic<Clock::time_point> lent_at_{};
};

}  // namespace moorage::peers
