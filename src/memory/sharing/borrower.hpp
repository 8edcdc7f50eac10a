#pragma once

#include <atomic>
#include <functional>
#include <mutex>

#include "memory/sharing/calls.hpp"

namespace moorage::peers {

/// Asks the other pools on one GPU for memory. Thread-safe, and every wait is bounded.
class Borrower {
 public:
  /// `self` is the id of the asker's own card, if it has one. `on_clash` hears of a lender that
  /// was working too.
  Borrower(Neighbourhood neighbourhood, std::string uuid, std::uint64_t self = 0,
           std::function<void()> on_clash = {});

  /// Sizes are in bytes.
  struct Need {
    std::uint64_t bytes = 0;
    /// Asked for beyond `bytes`, so that many small needs do not each make a call.
    std::uint64_t margin = 0;
    std::uint64_t held = 0;
    bool can_page = false;
    Clock::time_point absent_since;  ///< As `next_loan` takes it.
    /// If set, `borrow` returns as soon as this is true, and the lender goes on. The asker can then
    /// copy its pages in while the lender's are copied out. It calls again for the rest.
    std::function<bool()> has_a_part;
  };

  /// First takes everyone's idle pages, then live ones from idle programs as `next_loan` says, and
  /// then from busy ones. Gives the bytes by which the GPU may have more room now.
  std::uint64_t borrow(const Need& need);
  /// Has the others release host pages that they keep for later. True if any did.
  bool borrow_on_host(std::uint64_t bytes);

  // While one of these is true, nobody may wait on another process's behalf for a lock that the
  // asker could hold: the other may be waiting for it in turn. Of any two that ask each other, at
  // least one finds it true.
  [[nodiscard]] bool is_asking();
  [[nodiscard]] bool is_asking_on_host() const { return askers_on_host_ > 0; }

 private:
  [[nodiscard]] bool is_worth_asking(const Need& need, std::uint64_t bytes) const;
  std::uint64_t take_from_idle(const Need& need, std::uint64_t bytes);
  std::uint64_t take_live(const Need& need, std::uint64_t bytes, const Neighbour& lender);
  std::uint64_t ask_for_live(const Need& need, const PeerRequest& request, const Neighbour& lender,
                             std::optional<Answer>& answer);
  std::uint64_t follow_loan(const Need& need, std::optional<Answer>& answer);
  std::uint64_t gain_from(const Call& call, const Answer& answer, std::uint64_t wanted);

  const Neighbourhood neighbourhood_;
  const std::string uuid_;
  const std::uint64_t self_;
  const std::function<void()> on_clash_;
  std::atomic<unsigned> askers_{0};
  std::atomic<unsigned> askers_on_host_{0};
  std::atomic<Clock::time_point> rests_until_{};

  std::mutex loan_mutex_;
  std::optional<Call> loan_;  ///< One that was left under way.
};

}  // namespace moorage::peers
