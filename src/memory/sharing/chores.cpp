#include "memory/sharing/chores.hpp"

#include <fmt/core.h>

#include "base/files.hpp"
#include "base/quiet_thread.hpp"
#include "driver/gpu/checkpoint.hpp"
#include "memory/sharing/neighbours.hpp"
#include "memory/sharing/request_pass.hpp"
#include "memory/sharing/timeouts.hpp"

namespace moorage::peers {
namespace {

constexpr std::chrono::seconds kTimeBetweenFetches{1};
constexpr std::chrono::seconds kTimeBetweenSleeps{5};  ///< If one fails.

}  // namespace

void Chores::put_off_fetching() { next_fetch_ = Clock::now() + kTimeBetweenFetches; }

void Chores::start_if_due(const Holdings& now) {
  if (is_busy_ || gpu::is_checkpointed) return;
  const Clock::time_point time = Clock::now();
  const Clock::time_point worked_at = activity_.look().worked_at();
  const Clock::duration quiet = time - worked_at;
  const bool is_working = quiet < 2 * kTick && worked_at > lender_.lent_at();
  void (Chores::*chore)() = nullptr;
  if (settings_.deep_sleep_after && quiet >= *settings_.deep_sleep_after &&
      worked_at != refused_after_) {
    if (time >= next_sleep_ && activity_.waiters == 0) chore = &Chores::sleep_deeply_if_idle;
  } else if (pool_.paging_counters().is_asleep) {
    return;
  } else if (settings_.sleep_after && quiet >= *settings_.sleep_after && now.held > 0) {
    if (time >= next_sleep_) chore = &Chores::sleep_if_idle;
  } else if (is_working && time >= next_fetch_.load() && !borrower_.is_asking() &&
             Activity::waiters_on_any_gpu == 0 && wanted_back(pool_) > 0) {
    chore = &Chores::fetch_pages;
  }
  if (chore == nullptr && time >= next_take_back_) {
    const Loans loans = card_.loans();
    if (loans.repaid_bytes() > 0 || (loans.lent_bytes() > 0 && wanted_back(pool_) > 0)) {
      chore = &Chores::take_back;
    }
  }
  if (chore == nullptr) return;
  is_busy_ = true;
  try {
    start_quiet_thread([this, chore] {
      std::string fault;
      as_request([&] { (this->*chore)(); }, fault);
      is_busy_ = false;
    });
  } catch (const std::system_error&) {
    is_busy_ = false;
  }
}

void Chores::sleep_if_idle() try {
  if (activity_.pauses()) sleep_pool(pool_);
} catch (const Error& error) {
  next_sleep_ = Clock::now() + kTimeBetweenSleeps;
  if (std::exchange(has_told_of_sleep_, true)) return;
  write_quietly(STDERR_FILENO, fmt::format("moorage: --sleep-after on cuda:{}: {}\n",
                                           pool_.ordinal(), error.what()));
}

void Chores::sleep_deeply_if_idle() {
  if (!activity_.pauses()) return;
  std::string refusal;
  try {
    refusal = settings_.sleep_deeply().refusal;
    if (refusal.empty()) return;
    refusal = fmt::format("the sleep is not deep, because {}.", refusal);
    refused_after_ = activity_.look().worked_at();
  } catch (const Error& error) {
    refusal = error.what();
    next_sleep_ = Clock::now() + kTimeBetweenSleeps;
  }
  if (std::exchange(has_told_of_deep_sleep_, true)) return;
  write_quietly(STDERR_FILENO, fmt::format("moorage: --deep-sleep-after on cuda:{}: {}\n",
                                           pool_.ordinal(), refusal));
}

/// Takes back what borrowers have let go, before a stranger does, and recalls what is overdue.
void Chores::take_back() {
  if (borrower_.is_asking() || pool_.budget().stands_back) return;
  next_take_back_ = Clock::now() + kTimeBetweenFetches;
  const std::uint64_t overdue = wanted_back(pool_);
  if (overdue > 0) borrower_.recall(lacking_for(pool_, overdue));
  const std::uint64_t before = pool_.stats().held_bytes;
  restock(pool_, card_.loans().repaid_bytes());
  if (overdue > 0 && pool_.stats().held_bytes > before) bring_home(pool_);
  if (card_.loans().repaid_bytes() == 0 && wanted_back(pool_) == 0) next_take_back_ = {};
}

/// A working program whose pages are on the host gets them back once its neighbours can spare the
/// room. Bringing them home drains its work, so that is not tried before there is some. Room that
/// is simply free, its pager finds by itself.
void Chores::fetch_pages() {
  put_off_fetching();
  const std::uint64_t lacking = lacking_for(pool_, wanted_back(pool_));
  if (lacking == 0 || pool_.budget().stands_back) return;
  if (borrow_to_come_home_(lacking)) bring_home(pool_);
}

}  // namespace moorage::peers
