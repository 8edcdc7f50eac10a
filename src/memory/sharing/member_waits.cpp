#include "memory/sharing/member_waits.hpp"

#include <algorithm>
#include <utility>

#include "base/bytes.hpp"

namespace moorage::peers {

/// Making host pages takes some 0.35 s for each GiB.
std::chrono::seconds MemberWaits::patience_for(std::uint64_t bytes) {
  constexpr std::uint64_t kLargestGpu = 1024_GiB;
  return kAllowance + std::chrono::seconds{std::min(bytes, kLargestGpu) / 1_GiB};
}

bool MemberWaits::begin(Wait& wait) {
  const std::lock_guard lock{mutex_};
  wait.growth = growth_;
  std::erase_if(accounts_, [&](const auto& one) {
    return wait.began - std::max(one.second.ended_at, one.second.banned_until) > kLongestBan;
  });
  const auto own = accounts_.find(wait.member);
  return (own == accounts_.end() || admits(own->second, 1, wait.began)) &&
         admits(together_, kMembersTogether, wait.began);
}

/// Needs the mutex.
bool MemberWaits::admits(Account& account, unsigned members, Clock::time_point now) const {
  if (now < account.banned_until) return false;
  const Clock::duration pause = std::max(now - account.ended_at, Clock::duration{});
  account.ended_at += pause;
  account.wasted -= pause / 2;
  if (account.claims.count > 0 && growth_ >= account.claims.proof) {
    account.wasted -= std::exchange(account.claims, {}).waited;
    account.next_ban = kShortestBan;
  }
  // The claims of one shortage follow each other closely.
  if (pause > kShortestBan) account.claims = {};
  account.wasted = std::max(account.wasted, Clock::duration{});
  if (account.wasted == Clock::duration{}) account.largest = 0;
  if (account.wasted < members * patience_for(account.largest) &&
      account.claims.count < members * kMostClaims) {
    return true;
  }
  account = {.banned_until = now + account.next_ban,
             .next_ban = std::min(2 * account.next_ban, kLongestBan)};
  return false;
}

void MemberWaits::end(const Wait& wait, std::uint64_t claimed, Clock::time_point now) {
  const std::lock_guard lock{mutex_};
  charge(accounts_[wait.member], wait, claimed, now);
  charge(together_, wait, claimed, now);
}

void MemberWaits::charge(Account& account, const Wait& wait, std::uint64_t claimed,
                         Clock::time_point now) {
  // Several threads may have waited at once.
  const Clock::duration waited =
      std::max(now - std::max(wait.began, account.ended_at), Clock::duration{});
  account.ended_at = std::max(account.ended_at, now);
  account.wasted += waited;
  account.largest = std::max(account.largest, wait.wanted);
  if (claimed == 0) return;
  Account::Claims& claims = account.claims;
  if (claims.count++ == 0) claims.proof = wait.growth;
  // Half will do, since the rest may have gone to another program.
  claims.proof += (claimed + 1) / 2;
  // Otherwise a page now and then would keep a process waiting for hours.
  if (claimed >= wait.wanted / 2) claims.waited += waited;
}

void MemberWaits::note_growth(std::uint64_t bytes) {
  const std::lock_guard lock{mutex_};
  growth_ += bytes;
}

MemberWaits& member_waits() {
  static auto* const instance = new MemberWaits;
  return *instance;
}

}  // namespace moorage::peers
