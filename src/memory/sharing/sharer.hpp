#pragma once

#include <optional>

#include "memory/sharing/lender.hpp"
#include "memory/sharing/membership.hpp"

namespace moorage::peers {

/// How a shared pool deals with the user's other processes.
struct SharingSettings {
  std::optional<std::chrono::duration<double>> sleep_after;
  std::vector<HostBound> host_bounds;
  void (*after_command)() = [] {};  ///< Called before a user's command is answered.
};

/// A started shared pool's dealings with other processes: its card, its claim on host memory, and
/// the thread that takes requests for it. Thread-safe, and never destroyed.
class Sharer {
 public:
  /// `pool_size` is in bytes. A state directory that cannot be used only leaves it alone.
  Sharer(pool::Pool& pool, std::uint64_t pool_size, const SharingSettings& settings);

  // As `pool::RoomProvider` describes them.
  pool::Lent borrow(std::uint64_t bytes);
  bool borrow_in_parts(std::uint64_t bytes);
  bool claim_host(std::uint64_t bytes);
  void release_host(std::uint64_t bytes);

  /// The driver has failed a call for lack of `bytes`, which is zero if they are not known. Asks
  /// the neighbours for what the GPU still lacks. True if it may have more room now. `own` is null
  /// if the process has no started pool on that GPU.
  static bool borrow_for_driver(Sharer* own, int device, std::uint64_t bytes);

 private:
  void run() noexcept;
  [[nodiscard]] int keep_entry();
  void accept_calls(int listener);
  [[nodiscard]] Answer perform(const PeerRequest& request);
  [[nodiscard]] Answer perform_for_member(PeerRequest request);
  [[nodiscard]] Card copy_of_card();
  void note_growth();
  [[nodiscard]] Answer obey(const PeerRequest& request);
  Holdings show();
  pool::Lent ask(Borrower::Need need);
  [[nodiscard]] bool try_claim_host(std::uint64_t bytes);

  void start_chore_if_due(const Holdings& now);
  void sleep_if_idle();
  void fetch_pages();

  pool::Pool& pool_;
  const SharingSettings settings_;
  Card card_;  ///< Constant but for its figures, which are under the mutex.
  Activity activity_{pool_};
  Borrower borrower_;
  Lender lender_{pool_, activity_, borrower_};

  std::mutex mutex_;  ///< A pool's mutex may be held, so nothing waits under it.
  std::optional<Entry> entry_;
  bool is_withdrawn_ = false;
  std::optional<std::pair<std::uint64_t, std::uint64_t>> spare_counted_at_;  ///< Work and bytes.

  std::atomic<unsigned> calls_{0};
  std::atomic<bool> has_chore_{false};
  std::atomic<Clock::time_point> next_fetch_{};
  // Only whoever has set `has_chore_` uses these.
  Clock::time_point next_sleep_;
  bool has_told_of_sleep_ = false;

  std::atomic<std::uint64_t> last_held_{0};
  std::optional<Membership> membership_;
};

}  // namespace moorage::peers
