#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>

#include "base/mutex.hpp"
#include "memory/sharing/cards.hpp"

namespace moorage::peers {

/// Bounds the time that a process spends on the other members of a commons, whatever they answer.
///
/// A wait counts against a member, unless the member gave memory and the process's own pools then
/// really grew. One who has wasted too much time, or has too often claimed to give with nothing to
/// show for it, is not asked for a while. All members together have such a bound too, because one
/// person may have many user ids. Thread-safe; it reads no clock.
class MemberWaits {
 public:
  /// The waiting that a member may waste, beside a second for each GiB of the largest request.
  static constexpr std::chrono::seconds kAllowance{10};
  static constexpr unsigned kMostClaims = 16;
  /// For how long a member is then left alone. It doubles each time, until a claim is borne out.
  static constexpr std::chrono::seconds kShortestBan{30};
  static constexpr std::chrono::seconds kLongestBan{600};
  /// All members together may waste as much as this many.
  static constexpr unsigned kMembersTogether = 3;

  /// One request to a member. Sizes are in bytes.
  struct Wait {
    uid_t member = 0;
    std::uint64_t wanted = 0;
    Clock::time_point began;
    std::uint64_t growth = 0;  ///< What `begin` found.
  };

  /// The longest wait for one answer.
  [[nodiscard]] static std::chrono::seconds patience_for(std::uint64_t bytes);

  /// False if the member is not to be asked now.
  [[nodiscard]] bool begin(Wait& wait);
  /// `claimed` is what the member says that it has given.
  void end(const Wait& wait, std::uint64_t claimed, Clock::time_point now);
  /// A pool of this process has taken that many more bytes of device memory.
  void note_growth(std::uint64_t bytes);

 private:
  struct Account {
    Clock::duration wasted{};  ///< It falls by half of the time between waits.
    Clock::time_point ended_at;
    std::uint64_t largest = 0;
    struct Claims {
      unsigned count = 0;
      Clock::duration waited{};  ///< Forgiven when they are borne out,
      std::uint64_t proof = 0;   ///< which is when `growth_` has reached this.
    } claims;
    Clock::time_point banned_until;
    std::chrono::seconds next_ban = kShortestBan;
  };

  [[nodiscard]] bool admits(Account& account, unsigned members, Clock::time_point now) const;
  static void charge(Account& account, const Wait& wait, std::uint64_t claimed,
                     Clock::time_point now);

  Mutex<Rank::leaf> mutex_;
  std::uint64_t growth_ = 0;
  std::map<uid_t, Account> accounts_;
  Account together_;
};

/// This process's. It is never destroyed.
[[nodiscard]] MemberWaits& member_waits();

}  // namespace moorage::peers
