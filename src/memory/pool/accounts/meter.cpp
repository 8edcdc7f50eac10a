#include "memory/pool/accounts/meter.hpp"

#include <algorithm>

#include "base/bytes.hpp"

namespace moorage::pool {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;

}  // namespace

void Meter::enrol(Usage& usage) {
  const std::lock_guard lock{mutex_};
  usages_.push_back(&usage);
}

void Meter::settle(Usage& usage, unsigned client) {
  const std::unique_lock lock{mutex_, std::try_to_lock};
  for (const unsigned index : {client, kAllClients}) {
    Usage::Account& account = usage.accounts_[index];
    const std::uint64_t live = account.live.load(kRelaxed);
    if (live <= account.ceiling.load(kRelaxed)) continue;
    if (lock) {
      share_out(&usage, index);
    } else {
      account.ceiling.store(live + kRaceAllowance, kRelaxed);
    }
  }
}

/// Updates the peak, and deals the distance to it among the lanes that have live blocks.
void Meter::share_out(const Usage* asker, unsigned account) {
  std::uint64_t total = 0;
  std::uint64_t others = 0;
  for (const Usage* usage : usages_) {
    const std::uint64_t live = usage->accounts_[account].live.load(kRelaxed);
    total += live;
    others += usage != asker && live > 0 ? 1 : 0;
  }
  peaks_[account] = std::max(peaks_[account], total);
  marks_[account] = std::max(marks_[account], total);

  // The asker counts twice, since it is the one known to be growing.
  const std::uint64_t slack = std::min(peaks_[account], marks_[account]) - total;
  const std::uint64_t share = slack / (others + 2);
  for (Usage* usage : usages_) {
    Usage::Account& part = usage->accounts_[account];
    std::uint64_t ceiling = part.live.load(kRelaxed);
    if (usage == asker) {
      ceiling += slack - share * others;
    } else if (ceiling > 0) {
      ceiling += share;
    }
    part.ceiling.store(ceiling, kRelaxed);
  }
}

Meter::Figures Meter::figures(unsigned account) {
  const std::lock_guard lock{mutex_};
  Figures sum;
  for (const Usage* usage : usages_) {
    sum.live += usage->accounts_[account].live.load(kRelaxed);
    sum.allocations += usage->accounts_[account].allocations.load(kRelaxed);
  }
  sum.peak = peaks_[account] = std::max(peaks_[account], sum.live);
  sum.freed = excess(marks_[account], sum.live);
  return sum;
}

void Meter::forget_freed(unsigned account, std::uint64_t bytes) {
  const std::lock_guard lock{mutex_};
  if (marks_[account] == 0) return;
  marks_[account] = excess(marks_[account], bytes);
  share_out(nullptr, account);
}

void Meter::keep_peaks_in(std::span<std::uint64_t, kAccounts> storage) {
  const std::lock_guard lock{mutex_};
  std::ranges::copy(peaks_, storage.begin());
  peaks_ = storage;
}

void Meter::reset_peaks() {
  const std::lock_guard lock{mutex_};
  std::ranges::fill(peaks_, 0);
  for (unsigned account = 0; account < kAccounts; ++account) share_out(nullptr, account);
}

}  // namespace moorage::pool
