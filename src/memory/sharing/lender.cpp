#include "memory/sharing/lender.hpp"

#include <fmt/core.h>

#include "base/files.hpp"
#include "memory/paging/tuning.hpp"
#include "memory/sharing/controls.hpp"
#include "memory/sharing/neighbours.hpp"

namespace moorage::peers {
namespace {

using Outcome = Answer::Outcome;

/// Time enough for the asker to map a whole GPU's pages.
constexpr std::chrono::milliseconds kStandingBack{500};
/// Less than the asker's. A wait without a bound would also hold up a reset, and the process's end.
constexpr std::chrono::milliseconds kPatienceToLend{4500};

}  // namespace

/// The time in which a pool gives up device memory. Host memory is set aside for it first.
class Lender::Giving {
 public:
  explicit Giving(Lender& lender) : lender_{lender}, before_{lender.held()} {
    const std::uint64_t in_use = lender.pool_.table().host_bytes();
    lender.card_.change_loans([&](Loans& loans) { loans.begin_giving(in_use); });
  }
  Giving(const Giving&) = delete;
  Giving& operator=(const Giving&) = delete;

  /// Sets aside up to `bytes`, and gives the whole pages of that. `taker` is as in `OwnCard`.
  std::uint64_t set_aside(std::uint64_t bytes, std::uint64_t taker) {
    pool::Pool& pool = lender_.pool_;
    OwnCard& card = lender_.card_;
    const std::uint64_t page = pool.table().page_bytes();
    const std::uint64_t used = std::max(card.loans().promised(), pool.table().host_bytes());
    bytes = std::min(round_up(bytes, page), round_down(excess(host_allowance(pool), used), page));
    promised_ = card.promise(bytes, taker);
    if (promised_ < bytes && lender_.borrower_.borrow_on_host(bytes - promised_)) {
      promised_ += card.promise(bytes - promised_, taker);
    }
    return round_down(promised_, page);
  }
  [[nodiscard]] std::uint64_t given() const { return excess(before_, lender_.held()); }
  /// `record` adds to the loans, at the same moment. Gives the bytes that went to the driver.
  std::uint64_t end(const std::function<void(Loans&, std::uint64_t)>& record = {}) {
    const std::uint64_t bytes = given();
    // Split pages come back as whole ones.
    const std::uint64_t whole = round_up(bytes, lender_.pool_.table().page_bytes());
    has_ended_ = true;
    lender_.card_.change_loans([&](Loans& loans) {
      loans.end_giving(promised_, whole);
      if (record) record(loans, bytes);
    });
    return bytes;
  }
  ~Giving() {
    if (!has_ended_) gpu::if_possible([this] { end(); });
  }

 private:
  Lender& lender_;
  const std::uint64_t before_;
  std::uint64_t promised_ = 0;
  bool has_ended_ = false;
};

bool Lender::can_use_host() {
  if (!can_move_pages(pool_) || host_allowance(pool_) == 0) return false;
  if (!has_host_pages_) has_host_pages_ = refusal_of_host_pages(pool_).empty();
  return has_host_pages_;
}

/// Two programs that page have agreed to take turns, so what passes between them is not a loan.
bool Lender::is_turn(const PeerRequest& request) const {
  return request.takes_turns && can_page_out(pool_);
}

std::uint64_t Lender::idle_bytes() {
  return pool_.idle_bytes().value_or(excess(held(), pool_.stats().live_bytes));
}

Answer Lender::lend_idle(const PeerRequest& request) {
  const bool is_loan = !is_turn(request);
  if (held() == 0 || !can_be_interrupted(pool_)) return {};
  const std::uint64_t cache = cache_gauge.load()(pool_);
  const bool may_lend = (!is_loan || request.may_owe > 0) && can_use_host();
  if (!may_lend && cache >= held()) return {};
  // The two would pass the same pages to and fro at every step.
  if (request.can_page && activity_.look().needs_its_cache() &&
      !(activity_.pauses() && (!is_loan || activity_.look().is_idle(Clock::now())))) {
    return {Outcome::in_use};
  }
  // A pool that is short itself needs the idle pages that it is gathering.
  if (is_loan && borrower_.is_asking()) return {};
  // By the system clock, since waiting by the steady one needs glibc 2.34.
  const std::unique_lock lock{giving_, std::chrono::system_clock::now() +
                                           (request.can_page ? kStandingBack : kPatienceToLend)};
  if (!lock) return {};

  Giving giving{*this};
  std::uint64_t bytes = may_lend ? request.bytes : 0;
  if (is_loan) {
    const std::uint64_t may_owe = card_.loans().can_lend_to(request.asker)
                                      ? round_down(request.may_owe, pool_.table().page_bytes())
                                      : 0;
    bytes = giving.set_aside(std::min({bytes, may_owe, idle_bytes()}), request.asker);
  }
  bytes = std::max(bytes, std::min(request.bytes, excess(pool_.idle_bytes().value_or(0), cache)));
  gpu::if_possible([&] {
    const std::uint64_t lacking = excess(bytes, return_idle(bytes));
    // A pool that is asking may have the pager's lock.
    if (!borrower_.is_asking()) pool_.stranded().release_if_worthwhile(lacking);
  });
  const std::uint64_t given = giving.end([&](Loans& loans, std::uint64_t lent) {
    if (is_loan) loans.lent(request.asker, lent, Clock::now());
  });
  card_.settle();
  return {.bytes = given, .is_loan = is_loan};
}

Answer Lender::repay(const PeerRequest& request) {
  std::uint64_t bytes = std::min(request.bytes, card_.loans().owed_to(request.asker));
  if (bytes == 0 || !can_be_interrupted(pool_)) return {};
  const std::unique_lock lock{giving_, std::try_to_lock};
  if (!lock) return {Outcome::occupied};

  Giving giving{*this};
  const std::uint64_t on_host = pool_.table().host_bytes();
  std::uint64_t passed_on = 0;
  const auto lacking = [&] { return excess(bytes, giving.given() + passed_on); };
  Outcome outcome = Outcome::done;
  gpu::if_possible([&] {
    // The lender's own promise makes room for this, unless it is on the host already.
    const std::uint64_t promised = giving.set_aside(std::min(bytes, held()), request.asker);
    if (promised < std::min(bytes, held())) bytes = promised;
    if (bytes == 0) return;
    pool_.release(pool::Amount::up_to(std::min(bytes, promised)), pool::Wait::a_moment());
    if (lacking() == 0) return;
    pool_.stand_back(true);
    lent_at_ = Clock::time_point::max();
    // A pool that is asking may have the pager's lock. Now that it stands back, it soon stops.
    if (borrower_.is_asking()) {
      outcome = Outcome::occupied;
      return;
    }
    passed_on = borrower_.recall(lacking());
    page_out(pool_, std::min(lacking(), excess(promised, giving.given())), false);
  });
  if (lent_at() == Clock::time_point::max()) lent_at_ = Clock::now();
  const std::uint64_t given = giving.end([&](Loans& loans, std::uint64_t own) {
    loans.pass_on(passed_on);
    loans.repaid(request.asker, own + passed_on);
  });
  if (pool_.table().host_bytes() > on_host) tell_of_recall();
  return {outcome, given + passed_on};
}

void Lender::tell_of_recall() {
  if (has_told_as_borrower_.exchange(true)) return;
  write_quietly(
      STDERR_FILENO,
      fmt::format(
          "moorage: this program had borrowed memory on cuda:{}, and its lender has taken that "
          "back. So some data is now in host memory, and the program runs more slowly until "
          "the GPU has room.{}\n",
          pool_.ordinal(), programs_on(pool_.ordinal())));
}

void Lender::tell_of_host_pages() {
  const Loans loans = card_.loans();
  if (loans.promised() == 0) return;
  if (loans.lent_bytes() + loans.repaid_bytes() == 0) {
    tell_of_recall();
  } else if (!has_told_as_lender_.exchange(true)) {
    write_quietly(
        STDERR_FILENO,
        fmt::format(
            "moorage: this program had lent idle memory on cuda:{}, and cannot have it back "
            "yet. Meanwhile some data is in host memory, and the program runs more slowly.{}\n",
            pool_.ordinal(), programs_on(pool_.ordinal())));
  }
}

std::uint64_t Lender::return_idle(std::uint64_t bytes) {
  const std::uint64_t before = held();
  if (bytes == 0 || before == 0) return 0;
  if (pool_.release(pool::Amount::up_to(bytes), pool::Wait::a_moment()).after_queued_work > 0) {
    if (work_on(pool_, kPatienceToLend) != QueuedWork::unfinished) {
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
  const std::unique_lock lock{giving_, std::try_to_lock};
  if (is_asking || !lock) return {Outcome::occupied};

  std::uint64_t bytes = bytes_to_give(request, own, is_idle);
  Answer answer{is_working ? Outcome::in_use : Outcome::done};
  if (bytes == 0) return answer;
  Giving giving{*this};
  if (!is_turn(request)) {
    // Idle pages go first, and must have room on the host as the live ones do.
    const std::uint64_t promised = giving.set_aside(bytes, request.asker);
    if (idle_bytes() > promised) bytes = std::min(bytes, promised);
  }
  lent_at_ = Clock::time_point::max();
  if (!is_idle) pool_.stand_back(true);
  gpu::if_possible([&] { page_out(pool_, excess(bytes, return_idle(bytes)), !request.can_page); });
  answer.bytes = giving.end();
  lent_at_ = Clock::now();
  if (is_idle && answer.bytes > 0) activity_.note(&Rhythm::gave_way);
  return answer;
}

void Lender::end_standing_back() {
  const std::unique_lock lock{giving_, std::try_to_lock};
  if (lock && Clock::now() >= lent_at() + kStandingBack) pool_.stand_back(false);
}

Answer Lender::lend_host(const PeerRequest& request) {
  if (!can_be_interrupted(pool_)) return {};
  const auto taken = [this] { return pool_.budget().taken(pages::Store::host); };
  const std::uint64_t in_use = pool_.table().host_bytes();
  // A pager keeps some ready, and would take them back at once.
  const bool is_paging = in_use > 0 && !is_displaced(pool_) && !borrower_.is_asking();
  const std::uint64_t ready = is_paging ? paging::kSpareHostPages * pool_.table().page_bytes() : 0;
  // Releasing the pages of a promise would make no room.
  const std::uint64_t kept = std::max(ready, excess(card_.loans().promised(), in_use));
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
