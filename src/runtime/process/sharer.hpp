#pragma once

#include <optional>

#include "runtime/process/lender.hpp"
#include "runtime/process/settings.hpp"

namespace moorage::runtime {

/// A started shared pool's dealings with other processes: its card, its claim on host memory, and
/// the thread that takes errands for it. Thread-safe, and never destroyed.
class Sharer {
 public:
  /// `pool_size` is in bytes. A state directory that cannot be used only leaves it alone.
  Sharer(pool::Pool& pool, std::uint64_t pool_size, const SharingSettings& settings);

  [[nodiscard]] std::uint64_t id() const { return card_.id; }

  // As `pool::Observer` describes them.
  pool::Lent borrow(std::uint64_t bytes);
  bool borrow_in_parts(std::uint64_t bytes);
  bool claim_host(std::uint64_t bytes);
  void release_host(std::uint64_t bytes);

  /// For memory that the host cannot stand in for. The GPU lacks `bytes`.
  bool borrow_or_fail(std::uint64_t bytes);

 private:
  using Clock = peers::Clock;

  void run() noexcept;
  [[nodiscard]] int keep_entry();
  void accept_calls(int listener);
  [[nodiscard]] peers::Answer perform(const peers::Errand& errand);
  [[nodiscard]] peers::Answer obey(const peers::Errand& errand);
  peers::Holdings show();
  pool::Lent ask(peers::Borrower::Need need);
  [[nodiscard]] bool try_claim_host(std::uint64_t bytes);

  void start_chore_if_due(const peers::Holdings& now);
  void sleep_if_idle();
  void fetch_pages();

  pool::Pool& pool_;
  const SharingSettings settings_;
  peers::Card card_;  ///< Constant but for its figures, which are under the mutex.
  Activity activity_{pool_};
  peers::Borrower borrower_;
  Lender lender_{pool_, activity_, borrower_};

  std::mutex mutex_;  ///< A pool's mutex may be held, so nothing waits under it.
  std::optional<peers::Entry> entry_;
  bool is_withdrawn_ = false;
  std::optional<std::pair<std::uint64_t, std::uint64_t>> spare_counted_at_;  ///< Work and bytes.

  std::atomic<unsigned> calls_{0};
  std::atomic<bool> has_chore_{false};
  std::atomic<Clock::time_point> next_fetch_{};
  // Only whoever has set `has_chore_` uses these.
  Clock::time_point next_sleep_;
  bool has_told_of_sleep_ = false;
};

}  // namespace moorage::runtime
