#include "runtime/process/lender.hpp"

#include "driver/gpu/capture_gate.hpp"
#include "memory/paging/tuning.hpp"
#include "runtime/process/controls.hpp"

namespace moorage::runtime {
namespace {

using Outcome = peers::Answer::Outcome;

/// Time enough for the asker to map a whole GPU's pages.
constexpr std::chrono::milliseconds kStandingBack{500};
/// Less than the asker's. A wait without a bound would also hold up a reset, and the process's end.
constexpr std::chrono::milliseconds kPatienceToLend{4500};

}  // namespace

peers::Answer Lender::lend_idle(const peers::Errand& errand) {
  // The two would pass the same pages to and fro at every step.
  if (errand.can_page && activity_.look().needs_its_cache() && !activity_.pauses()) {
    return {Outcome::in_use};
  }
  const std::uint64_t before = held();
  const std::uint64_t lacking = excess(errand.bytes, return_idle(errand.bytes));
  // A pool that is asking may have the pager's lock.
  if (!borrower_.is_asking()) pool_.give_back_stranded(lacking);
  return {.bytes = excess(before, held())};
}

std::uint64_t Lender::return_idle(std::uint64_t bytes) {
  const std::uint64_t before = held();
  if (bytes == 0 || before == 0) return 0;
  const bool has_more_later = pool_.give_back(bytes) > 0;
  // Without the guard, a wait for the GPU could ruin a capture that we cannot see.
  if (has_more_later && (gpu::capture_gate().is_informed() || activity_.pauses())) {
    // By the system clock, since waiting by the steady one needs glibc 2.34.
    const std::unique_lock lock{waiting_,
                                std::chrono::system_clock::now() + std::chrono::seconds{1}};
    if (lock && work_on(pool_, kPatienceToLend) != QueuedWork::unfinished) {
      pool_.wait_and_give_back(excess(bytes, excess(before, held())));
    }
  }
  return excess(before, held());
}

peers::Answer Lender::lend_live(const peers::Errand& errand, const peers::Holdings& own) {
  if (own.can_page == 0) return {};
  const bool is_asking = borrower_.is_asking();
  const bool is_working = is_asking || !activity_.pauses();
  const bool is_idle = !is_working && activity_.look().is_idle(peers::Clock::now());
  if (!is_idle && errand.kind == peers::Errand::Kind::lend_live_if_idle) return {Outcome::occupied};
  if (is_working && errand.can_page) activity_.note(&peers::Rhythm::clashed);
  const std::unique_lock lock{moving_, std::try_to_lock};
  if (is_asking || !lock) return {Outcome::occupied};

  const std::uint64_t bytes = peers::bytes_to_give(errand, own, is_idle);
  peers::Answer answer{is_working ? Outcome::in_use : Outcome::done};
  if (bytes == 0) return answer;
  lent_at_ = peers::Clock::time_point::max();
  if (!is_idle) pool_.stand_back(true);
  const std::uint64_t before = held();
  gpu::if_possible([&] { page_out(pool_, excess(bytes, return_idle(bytes)), !errand.can_page); });
  answer.bytes = excess(before, held());
  lent_at_ = peers::Clock::now();
  if (is_idle && answer.bytes > 0) activity_.note(&peers::Rhythm::gave_way);
  return answer;
}

void Lender::end_standing_back() {
  const std::unique_lock lock{moving_, std::try_to_lock};
  if (lock && peers::Clock::now() >= lent_at() + kStandingBack) pool_.stand_back(false);
}

peers::Answer Lender::lend_host(const peers::Errand& errand) {
  if (!pool_.maps_pages()) return {};
  const auto taken = [this] { return pool_.budget().taken(pool::Tier::host); };
  const std::uint64_t in_use = pool_.table().host_bytes();
  // A pager keeps some ready, and would take them back at once.
  const bool is_paging = in_use > 0 && !is_displaced(pool_) && !borrower_.is_asking();
  const std::uint64_t kept = is_paging ? paging::kSpareHostPages * pool_.table().page_bytes() : 0;
  // Free pages are a busy program's cache.
  const bool is_at_rest =
      in_use > 0 && (is_displaced(pool_) || activity_.look().is_idle(peers::Clock::now()));
  if (taken() <= in_use + kept && !is_at_rest) return {};
  if (borrower_.is_asking_on_host()) return {Outcome::occupied};
  const std::uint64_t before = taken();
  if (is_at_rest && pool_.live_host_bytes() < in_use) {
    // Once their work has finished, this makes spares of them.
    static_cast<void>(work_on(pool_, peers::Rhythm::kShortPause));
    static_cast<void>(pool_.give_back(0));
  }
  const pool::Pool::Pages pages{pool_};
  pool::PageMapper& mapper = pages.store.mapper();
  mapper.release_spares(pool::Tier::host,
                        std::max(kept, excess(mapper.spare_bytes(pool::Tier::host), errand.bytes)));
  return {.bytes = excess(before, taken())};
}

}  // namespace moorage::runtime
