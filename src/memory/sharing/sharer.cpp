#include "memory/sharing/sharer.hpp"

#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>

#include "base/files.hpp"
#include "base/quiet_thread.hpp"
#include "driver/gpu/gate.hpp"
#include "memory/sharing/controls.hpp"
#include "memory/sharing/neighbours.hpp"
#include "memory/sharing/request_pause.hpp"
#include "records/identity.hpp"

namespace moorage::peers {
namespace {

using namespace std::chrono_literals;
using pool::Lent;

constexpr auto kTick = 100ms;
/// Its files are looked for once in so many ticks: a cleaner of /tmp may have taken them.
constexpr unsigned kTicksPerCheck = 5;
/// After this long without work, its idle pages count as free in other programs' figures.
constexpr auto kTimeToSpare = 1s;
constexpr auto kTimeBetweenFetches = 1s;
constexpr auto kTimeBetweenSleeps = 5s;  ///< If one fails.
/// Each request has a thread, since one that waits must hold up neither the others nor the card.
constexpr unsigned kMostCalls = 32;

/// More than a context or a kernel's code takes on any GPU so far.
constexpr std::uint64_t kUnknownNeed = 1_GiB;

/// False if requests are paused. An error ends the request, and becomes `fault`.
template <typename Action>
bool as_request(Action action, std::string& fault) {
  const RequestUnderWay under_way;
  const bool may_begin = RequestUnderWay::may_begin();
  try {
    if (may_begin) action();
  } catch (const std::exception& error) {
    gpu::if_possible([&] { fault = error.what(); });
  }
  return may_begin;
}

Card card_of(pool::Pool& pool, std::uint64_t pool_size, const SharingSettings& settings) {
  const status::Process self = status::identify_self();
  Card card{.holdings = {.kept = pool_size},
            .part_bytes = part_of(pool),
            .id = own_card_id(pool.ordinal()),
            .pid = self.pid,
            .pid_namespace = self.pid_namespace,
            .ordinal = static_cast<std::uint64_t>(pool.ordinal()),
            .uuid = padded<sizeof card.uuid>(pool.device().uuid()),
            .job = padded<sizeof card.job>(self.job),
            .command = padded<sizeof card.command>(self.command)};
  std::copy_n(self.ancestors.begin(), std::min(self.ancestors.size(), card.ancestors.size()),
              card.ancestors.begin());
  // The innermost are the likeliest to bind. The first bound, the machine's, has no cgroup.
  const auto& bounds = settings.host_bounds;
  for (std::size_t i = 0; i < std::min(bounds.size(), card.cgroups.size()); ++i) {
    card.cgroups[i] = bounds[bounds.size() - 1 - i].cgroup;
  }
  return card;
}

}  // namespace

Sharer::Sharer(pool::Pool& pool, std::uint64_t pool_size, const SharingSettings& settings)
    : pool_{pool},
      settings_{settings},
      card_{card_of(pool, pool_size, settings)},
      borrower_{neighbourhood(), pool.device().uuid(), card_.id,
                [this] { activity_.note(&Rhythm::clashed); }} {
  card_.holdings.written_at = card_.holdings.worked_at = ticks_of(Clock::now());
  static_cast<void>(neighbourhood().all());  // This clears away what killed processes have left.
  static_cast<void>(keep_entry());
  on_exit(
      [](int /*status*/, void* self) {
        auto& sharer = *static_cast<Sharer*>(self);
        if (sharer.card_.pid != static_cast<std::uint64_t>(getpid())) return;  // A forked child.
        // Exit may have been called from a signal handler, on a thread that has the mutex.
        const std::unique_lock lock{sharer.mutex_, std::try_to_lock};
        if (!lock) return;
        sharer.is_withdrawn_ = true;
        if (sharer.entry_) sharer.entry_->withdraw();
      },
      this);
  gpu::if_possible([this] { start_quiet_thread([this] { run(); }); });
  if (neighbourhood().commons().empty()) return;
  const Membership::Pool own{
      .card = [this] { return copy_of_card(); },
      .perform = [this](const PeerRequest& request) { return perform_for_member(request); }};
  gpu::if_possible([&] { membership_.emplace(neighbourhood(), own); });
}

void Sharer::run() noexcept {
  pthread_setname_np(pthread_self(), "moorage-share");
  int listener = -1;
  for (unsigned ticks = 0; !RequestPause::is_for_good(); ++ticks) {
    gpu::if_possible([&] {
      start_chore_if_due(show());
      lender_.end_standing_back();
      if (ticks % kTicksPerCheck == 0) listener = keep_entry();
    });
    pollfd waiting{.fd = listener, .events = POLLIN};
    if (poll(&waiting, 1, static_cast<int>(kTick.count())) <= 0) continue;
    gpu::if_possible([&] {
      listener = keep_entry();
      accept_calls(listener);
    });
  }
}

/// Gives the listener, or -1.
int Sharer::keep_entry() {
  const std::lock_guard lock{mutex_};
  if (is_withdrawn_) return -1;
  const auto make = [this] { entry_.emplace(neighbourhood(), card_); };
  if (!entry_ || !entry_->is_intact()) gpu::if_possible(make);
  return entry_ ? entry_->listener() : -1;
}

void Sharer::accept_calls(int listener) {
  Descriptor caller{calls_ < kMostCalls ? accept4(listener, nullptr, nullptr, SOCK_CLOEXEC) : -1};
  if (!caller) {
    std::this_thread::sleep_for(10ms);  // It stays in the queue, and we must not spin.
    return;
  }
  start_quiet_thread([this, caller = std::move(caller)] {
    ++calls_;
    gpu::if_possible(
        [&] { take_call(caller.get(), [this](const auto& request) { return perform(request); }); });
    --calls_;
  });
}

Answer Sharer::perform(const PeerRequest& request) {
  using Outcome = Answer::Outcome;
  Answer answer{Outcome::refused};
  if (!as_request([&] { answer = obey(request); }, answer.text)) {
    answer.text = "it is ending, or resetting its GPU";
  }
  // The asker may read the card next, and a user may run `moorage top`.
  show();
  if (request.kind >= PeerRequest::Kind::trim) settings_.after_command();
  return answer;
}

/// Whatever a member claims to need, a busy program gives only what its user has beyond a fair
/// share.
Answer Sharer::perform_for_member(PeerRequest request) {
  // Without the guard, giving memory could ruin a capture that we cannot see.
  if (!gpu::Gate::sees_captures()) return {};
  const std::uint64_t most =
      beyond_share(neighbourhood(), copy_of_card(), pool_.device().total_bytes());
  bool is_idle = false;
  std::string fault;
  if (request.bytes > most && request.kind != PeerRequest::Kind::lend_live_if_idle) {
    as_request([&] { is_idle = activity_.pauses() && activity_.look().is_idle(Clock::now()); },
               fault);
    if (!is_idle) request.bytes = most;
  }
  return perform(request);
}

Card Sharer::copy_of_card() {
  const std::lock_guard lock{mutex_};
  return card_;
}

void Sharer::note_growth() {
  const std::uint64_t held = pool_.budget().taken(pages::Store::device);
  member_waits().note_growth(excess(held, last_held_.exchange(held)));
}

Answer Sharer::obey(const PeerRequest& request) {
  using Kind = PeerRequest::Kind;
  switch (request.kind) {
    case Kind::lend_idle:
      return lender_.lend_idle(request);
    case Kind::lend_live:
    case Kind::lend_live_if_idle:
      return lender_.lend_live(request, show());
    case Kind::lend_host:
      return lender_.lend_host(request);
    case Kind::trim:
      return {.text = trim_pool(pool_)};
    case Kind::limit:
      if (request.can_page) allow_overflow(pool_);
      return {.text = limit_pool(pool_, request.bytes)};
    case Kind::sleep:
      return {.text = sleep_pool(pool_)};
    case Kind::wake:
      activity_.note(&Rhythm::worked);
      return {.text = wake_pool(pool_)};
  }
  return {};
}

/// Brings the card up to date. It never waits for the pool.
Holdings Sharer::show() {
  note_growth();
  const Clock::time_point worked_at = activity_.look().worked_at();
  std::unique_lock lock{mutex_};
  const moorage_stats stats = pool_.stats();
  Holdings& now = card_.holdings;
  now.written_at = ticks_of(Clock::now());
  now.worked_at = ticks_of(worked_at);
  now.held = stats.held_bytes;
  now.live = stats.live_bytes;
  now.kept = std::min(now.kept, stats.limit_bytes);
  now.can_page = can_page_out(pool_) ? 1 : 0;
  if (const std::pair state{now.worked_at, now.held}; state != spare_counted_at_) {
    lock.unlock();  // The pool may ask its holder.
    const auto idle = Clock::now() - worked_at >= kTimeToSpare ? pool_.idle_bytes() : std::nullopt;
    lock.lock();
    now.spare = std::min(idle.value_or(0), excess(now.held, now.kept));
    spare_counted_at_ = idle ? std::optional{state} : std::nullopt;
  }
  card_.host_bytes_in_use = pool_.maps_pages() ? pool_.table().host_bytes() : 0;
  if (entry_) entry_->show(now, card_.host_bytes_in_use);
  return now;
}

Lent Sharer::borrow(std::uint64_t bytes) {
  const bool can_page = pool_.budget().limit(pages::Store::host) > 0;
  const std::uint64_t most = excess(pool_.device().total_bytes(), pool_.stats().held_bytes);
  if (pool_.budget().stands_back || (!can_page && bytes > most)) return Lent::nothing;
  return ask({.bytes = lacking_for(pool_, std::min(bytes, most)), .can_page = can_page});
}

bool Sharer::borrow_in_parts(std::uint64_t bytes) {
  if (pool_.budget().stands_back) return false;
  const std::uint64_t page = pool_.table().page_bytes();
  const std::uint64_t part = std::max(std::min(bytes, margin_on(pool_.device())), page);
  // In any mode, a program can run with these pages where they are.
  const auto has_a_part = [this, part] { return lacking_for(pool_, part) == 0; };
  return ask({.bytes = lacking_for(pool_, bytes), .can_page = true, .has_a_part = has_a_part}) !=
         Lent::nothing;
}

bool Sharer::borrow_for_driver(Sharer* own, int device, std::uint64_t bytes) {
  if (own == nullptr || !gpu::is_primary_context_open(device)) {
    // The call may be the one that opens our context, so the GPU cannot be asked what it has free.
    Borrower borrower{neighbourhood(), gpu::Device::uuid_of(device), own_card_id(device)};
    return borrower.borrow({.bytes = bytes > 0 ? bytes : kUnknownNeed, .margin = 64_MiB}) > 0;
  }
  const gpu::Device& gpu = own->pool_.device();
  if (bytes > gpu.total_bytes()) return false;
  const std::uint64_t lacking =
      bytes > 0 ? excess(bytes, free_on(gpu)) : std::min(kUnknownNeed, gpu.total_bytes() / 16);
  return own->ask({.bytes = lacking}) != Lent::nothing;
}

Lent Sharer::ask(Borrower::Need need) {
  note_growth();
  need.bytes = std::max<std::uint64_t>(need.bytes, 1);
  // Pages that come home are all that is needed, and every page more would take a host page.
  need.margin = need.has_a_part ? pool_.table().page_bytes() : margin_on(pool_.device());
  need.absent_since = activity_.look().many_turns_ago();
  need.held = pool_.budget().taken(pages::Store::device);
  activity_.note(&Rhythm::was_short);
  const std::uint64_t gained = borrower_.borrow(need);
  activity_.note(&Rhythm::was_short);
  if (gained == 0) return Lent::nothing;
  // The caller is using that room, or will ask again: a fetch now would borrow it twice.
  next_fetch_ = Clock::now() + kTimeBetweenFetches;
  return gained >= need.bytes ? Lent::all : Lent::part;
}

bool Sharer::claim_host(std::uint64_t bytes) {
  // Another process may have had a claim on show that it then withdrew, or may take what was lent.
  constexpr int kMostTries = 4;
  for (int tries = 0; tries < kMostTries; ++tries) {
    if (try_claim_host(bytes)) return true;
    // No more than that: a call costs far less than a page that must be made again.
    if (!borrower_.borrow_on_host(bytes) && tries > 0) break;
  }
  return false;
}

/// The claim is shown before the sum is taken. So of two processes that claim the last bytes at
/// once, at least one sees the other, and no lock is needed.
bool Sharer::try_claim_host(std::uint64_t bytes) {
  std::unique_lock lock{mutex_};
  const std::uint64_t own = card_.host_bytes += bytes;
  if (entry_) entry_->show_host_bytes(own);
  lock.unlock();
  if (neighbourhood().has_room_on_host(card_.id, own, settings_.host_bounds)) return true;
  release_host(bytes);
  return false;
}

void Sharer::release_host(std::uint64_t bytes) {
  const std::lock_guard lock{mutex_};
  card_.host_bytes -= bytes;
  if (entry_) entry_->show_host_bytes(card_.host_bytes);
}

void Sharer::start_chore_if_due(const Holdings& now) {
  if (has_chore_ || pool_.paging_counters().is_asleep) return;
  const Clock::time_point time = Clock::now();
  const Clock::time_point worked_at = activity_.look().worked_at();
  const Clock::duration quiet = time - worked_at;
  const bool is_working = quiet < 2 * kTick && worked_at > lender_.lent_at();
  void (Sharer::*chore)() = nullptr;
  if (settings_.sleep_after && quiet >= *settings_.sleep_after && now.held > 0) {
    if (time >= next_sleep_) chore = &Sharer::sleep_if_idle;
  } else if (is_working && time >= next_fetch_.load() && !borrower_.is_asking() &&
             wanted_back(pool_) > 0) {
    chore = &Sharer::fetch_pages;
  }
  if (chore == nullptr) return;
  has_chore_ = true;
  try {
    start_quiet_thread([this, chore] {
      std::string fault;
      as_request([&] { (this->*chore)(); }, fault);
      has_chore_ = false;
    });
  } catch (const std::system_error&) {
    has_chore_ = false;
  }
}

void Sharer::sleep_if_idle() try {
  if (activity_.pauses()) sleep_pool(pool_);
} catch (const Error& error) {
  next_sleep_ = Clock::now() + kTimeBetweenSleeps;
  if (std::exchange(has_told_of_sleep_, true)) return;
  write_quietly(STDERR_FILENO, fmt::format("moorage: --sleep-after on cuda:{}: {}\n",
                                           pool_.ordinal(), error.what()));
}

/// A working program whose pages are on the host gets them back once its neighbours can spare the
/// room. Bringing them home drains its work, so that is not tried before there is some. Room that
/// is simply free, its pager finds by itself.
void Sharer::fetch_pages() {
  next_fetch_ = Clock::now() + kTimeBetweenFetches;
  const std::uint64_t lacking = lacking_for(pool_, wanted_back(pool_));
  if (lacking == 0 || pool_.budget().stands_back) return;
  if (ask({.bytes = lacking, .can_page = true}) != Lent::nothing) bring_home(pool_);
}

}  // namespace moorage::peers
