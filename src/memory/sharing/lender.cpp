#include "memory/sharing/lender.hpp"

#include "driver/gpu/capture_gate.hpp"
#include "memory/paging/tuning.hpp"
#include "memory/sharing/controls.hpp"

namespace moorage::peers {
namespace {

using Outcome = Answer::Outcome;

/// Time enough for the asker to map a whole GPU's pages.
constexpr std::chrono::milliseconds kStandingBack{500};
/// Less than the asker's. A wait without a bound would also hold up a reset, and the process's end.
constexpr std::chrono::milliseconds kPatienceToLend{4500};

}  // namespace

Answer Lender::lend_idle(const PeerRequest& request) {
  // The two would pass the same pages to and fro at every step.
  if (request.can_page && activity_.look().needs_its_cache() && !activity_.pauses()) {
    return {Outcome::in_use};
  }
  const std::uint64_t before = held();
  const std::uint64_t lacking = excess(request.bytes, return_idle(request.bytes));
  // A pool that is asking may have the pager's lock.
  if (!borrower_.is_asking()) pool_.stranded().release_if_worthwhile(lacking);
  return {.bytes = excess(before, held())};
}

std::uint64_t Lender::return_idle(std::uint64_t bytes) {
  const std::uint64_t before = held();
  if (bytes == 0 || before == 0) return 0;
  const bool has_more_later =
      pool_.release(pool::Amount::up_to(bytes), pool::Wait::a_moment()).after_queued_work > 0;
  // Without the guard, a wait for the GPU could ruin a capture that we cannot see.
  if (has_more_later && (gpu::capture_gate().is_informed() || activity_.pauses())) {
    // By the system clock, since waiting by the steady one needs glibc 2.34.
    const std::unique_lock lock{waiting_,
                                std::chrono::system_clock::now() + std::chrono::seconds{1}};
    if (lock && work_on(pool_, kPatienceToLend) != QueuedWork::unfinished) {
      pool_.release(pool::Amount::up_to(excess(bytes, excess(before, held()))),
                    pool::Wait::at_most(pool::Vigil::kLong));
    }
  }
  return excess(before, held());
}

Answer Lender::lend_live(const PeerRequest& request, const Holdings& own) {
  if (own.can_page == 0) return {};
  const bool is_asking = borrower_.is_asking();
  const bool is_working = is_asking || !activity_.pauses();
  const bool is_idle = !is_working && activity_.look().is_idle(Clock::now());
  if (!is_idle && request.kind == PeerRequest::Kind::lend_live_if_idle) return {Outcome::occupied};
  if (is_working && request.can_page) activity_.note(&Rhythm::clashed);
  const std::unique_lock lock{moving_, std::try_to_lock};
  if (is_asking || !lock) return {Outcome::occupied};

  const std::uint64_t bytes = bytes_to_give(request, own, is_idle);
  Answer answer{is_working ? Outcome::in_use : Outcome::done};
  if (bytes == 0) return answer;
  lent_at_ = Clock::time_point::max();
  if (!is_idle) pool_.stand_back(true);
  const std::uint64_t before = held();
  gpu::if_possible([&] { page_out(pool_, excess(bytes, return_idle(bytes)), !request.can_page); });
  answer.bytes = excess(before, held());
  lent_at_ = Clock::now();
  if (is_idle && answer.bytes > 0) activity_.note(&Rhythm::gave_way);
  return answer;
}

void Lender::end_standing_back() {
  const std::unique_lock lock{moving_, std::try_to_lock};
  if (lock && Clock::now() >= lent_at() + kStandingBack) pool_.stand_back(false);
}

Answer Lender::lend_host(const PeerRequest& request) {
  if (!pool_.maps_pages()) return {};
  const auto taken = [this] { return pool_.budget().taken(pages::Store::host); };
  const std::uint64_t in_use = pool_.table().host_bytes();
  // A pager keeps some ready, and would take them back at once.
  const bool is_paging = in_use > 0 && !is_displaced(pool_) && !borrower_.is_asking();
  const std::uint64_t kept = is_paging ? paging::kSpareHostPages * pool_.table().page_bytes() : 0;
  // Free pages are a busy program's cache.
  const bool is_at_rest =
      in_use > 0 && (is_displaced(pool_) || activity_.look().is_idle(Clock::now()));
  if (taken() <= in_use + kept && !is_at_rest) return {};
  if (borrower_.is_asking_on_host()) return {Outcome::occupied};
  const std::uint64_t before = taken();
  if (is_at_rest && pool_.live_host_bytes() < in_use) {
    // Once their work has finished, this makes spares of them.
    static_cast<void>(work_on(pool_, Rhythm::kShortPause));
    pool_.release(pool::Amount::up_to(0), pool::Wait::a_moment());
  }
  const auto scope = pool_.enter();
  pages::Space& space = pool_.space();
  space.release_spares(
      pages::Store::host,
      std::max(kept, excess(space.spare_bytes(pages::Store::host), request.bytes)));
  return {.bytes = excess(before, taken())};
}

}  // namespace moorage::peers
