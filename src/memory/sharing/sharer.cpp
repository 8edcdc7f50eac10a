#include "memory/sharing/sharer.hpp"

#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>

#include "base/quiet_thread.hpp"
#include "driver/gpu/checkpoint.hpp"
#include "driver/gpu/gate.hpp"
#include "memory/sharing/controls.hpp"
#include "memory/sharing/neighbours.hpp"
#include "memory/sharing/request_pass.hpp"
#include "memory/sharing/timeouts.hpp"
#include "records/identity.hpp"

namespace moorage::peers {
namespace {

using namespace std::chrono_literals;
using pool::Lent;

/// While a program that takes turns works, so that its pauses are seen and timed.
constexpr auto kShortTick = 10ms;
/// Its files are looked for once in so many ticks: a cleaner of /tmp may have taken them.
constexpr unsigned kTicksPerCheck = 5;
/// Each request has a thread, since one that waits must hold up neither the others nor the card.
constexpr unsigned kMostCalls = 32;

/// More than a context or a kernel's code takes on any GPU so far.
constexpr std::uint64_t kUnknownNeed = 1_GiB;

Card card_of(pool::Pool& pool, std::uint64_t pool_size, const SharingSettings& settings) {
  const status::Process self = status::identify_self();
  const std::uint64_t now = ticks_of(Clock::now());
  Card card{.holdings = {.written_at = now, .worked_at = now, .kept = pool_size},
            .part_bytes = part_of(pool),
            .pid = self.pid,
            .pid_namespace = self.pid_namespace,
            .ordinal = static_cast<std::uint64_t>(pool.ordinal()),
            .uuid = padded<sizeof card.uuid>(pool.device().uuid()),
            .job = padded<sizeof card.job>(self.job),
            .command = padded<sizeof card.command>(self.command),
            .standing = {.priority = settings.priority}};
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
      borrower_{neighbourhood(), pool.device().uuid(), card_,
                [this] { activity_.note(&Rhythm::clashed); }, [this] { return room(); }} {
  card_.open(card_of(pool, pool_size, settings), settings.host_bounds);
  static_cast<void>(neighbourhood().all());  // This clears away what killed processes have left.
  static_cast<void>(card_.keep());
  // A restore that began before the card was there has not asked this program to make way.
  static_cast<void>(lender_.make_way());
  lender_.end_standing_back();
  on_exit(
      [](int /*status*/, void* card) {
        // A restore is still to come, which the card must show. The others clear it away
        // afterwards.
        if (!gpu::is_checkpointed) static_cast<OwnCard*>(card)->withdraw();
      },
      &card_);
  gpu::if_possible([this] { start_quiet_thread([this] { run(); }); });
  if (neighbourhood().commons().empty()) return;
  borrower_.may_ask_members = false;
  const Membership::Pool own{
      .card = [this] { return card_.copy(); },
      .is_listed = [this](bool is) { borrower_.may_ask_members = is; },
      .perform = [this](const PeerRequest& request,
                        uid_t member) { return perform_for_member(request, member); }};
  gpu::if_possible([&] { membership_.emplace(neighbourhood(), own); });
}

void Sharer::run() noexcept {
  pthread_setname_np(pthread_self(), "moorage-share");
  int listener = -1;
  Clock::time_point next_tick;
  for (unsigned ticks = 0; !gpu::Gate::has_ended();) {
    auto pause = kTick;
    gpu::if_possible([&] {
      const Clock::time_point now = Clock::now();
      if (can_page_out(pool_) && now - activity_.look().worked_at() < kTick) pause = kShortTick;
      if (now < next_tick) return;
      next_tick = now + kTick - kShortTick;
      card_.settle();
      chores_.start_if_due(show());
      lender_.end_standing_back();
      if (ticks++ % kTicksPerCheck == 0) listener = card_.keep();
    });
    pollfd waiting{.fd = listener, .events = POLLIN};
    if (poll(&waiting, 1, static_cast<int>(pause.count())) <= 0) continue;
    gpu::if_possible([&] {
      listener = card_.keep();
      accept_calls(listener);
    });
  }
  pool_.stand_back(false);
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
Answer Sharer::perform_for_member(PeerRequest request, uid_t member) {
  if (!can_be_interrupted(pool_) || gpu::is_checkpointed) return {};
  if (request.kind == PeerRequest::Kind::recall ||
      request.kind == PeerRequest::Kind::lend_live_if_idle) {
    return perform(request);
  }
  // Requests that come together must not each have that surplus.
  const std::uint64_t asked = request.bytes;
  const std::uint64_t under_way = asked_by_members_.fetch_add(asked);
  Answer answer{Answer::Outcome::refused};
  gpu::if_possible([&] {
    const std::uint64_t surplus =
        excess(beyond_share(neighbourhood(), card_.copy(), member, pool_.device().total_bytes()),
               under_way);
    bool is_idle = false;
    if (asked > surplus) {
      as_request([&] { is_idle = activity_.pauses() && activity_.look().is_idle(Clock::now()); },
                 answer.text);
      if (!is_idle) request.bytes = surplus;
    }
    answer = perform(request);
  });
  asked_by_members_ -= asked;
  return answer;
}

std::optional<std::uint64_t> Sharer::room() {
  if (!gpu::is_primary_context_open(pool_.ordinal())) return std::nullopt;
  return free_on(pool_.device()) + pool_.budget().taken(pages::Store::device);
}

Answer Sharer::obey(const PeerRequest& request) {
  using Kind = PeerRequest::Kind;
  if (gpu::is_checkpointed) {
    // It has nothing to give, and any call to the driver would bring it back.
    if (request.kind < Kind::make_way) return {};
    if (request.kind == Kind::trim) return {.text = "holds nothing"};
    if (request.kind == Kind::sleep) return {.text = "in deep sleep already."};
  }
  switch (request.kind) {
    case Kind::lend_idle:
      return lender_.lend_idle(request);
    case Kind::lend_live:
    case Kind::lend_live_if_idle:
      return lender_.lend_live(request, show());
    case Kind::lend_host:
    case Kind::clear_host:
      return lender_.lend_host(request);
    case Kind::recall:
      return lender_.repay(request);
    case Kind::offer:
      return lender_.offer(request);
    case Kind::make_way:
      return lender_.make_way();
    case Kind::trim:
      return {.text = trim_pool(pool_)};
    case Kind::limit:
      if (request.can_page) allow_overflow(pool_);
      return {.text = limit_pool(pool_, request.bytes)};
    case Kind::sleep:
      return {.text = sleep_pool(pool_)};
    case Kind::sleep_deeply: {
      const auto [words, refusal] = settings_.sleep_deeply();
      return {.text = refusal.empty()
                          ? words
                          : fmt::format("not in deep sleep, because {}. It is {}", refusal, words)};
    }
    case Kind::wake:
      activity_.note(&Rhythm::worked);
      return {.text = wake_pool(pool_)};
  }
  return {};
}

/// Brings the card up to date. It never waits for the pool.
Holdings Sharer::show() {
  const moorage_stats stats = pool_.stats();
  return card_.show({.written_at = ticks_of(Clock::now()),
                     .worked_at = ticks_of(activity_.look().worked_at()),
                     .live = stats.live_bytes,
                     .kept = stats.limit_bytes,
                     .can_page = can_page_out(pool_) ? 1U : 0U},
                    pool_.maps_pages() ? pool_.space().host_bytes_in_use() : 0);
}

std::uint64_t Sharer::unused_promise() {
  return excess(promised_host_bytes(), pool_.table().host_bytes());
}

Lent Sharer::borrow(std::uint64_t bytes) {
  const pages::Budget& budget = pool_.budget();
  if (pool_.maps_pages()) bytes = excess(bytes, pool_.space().spare_bytes(pages::Store::device));
  const std::uint64_t most = excess(pool_.device().total_bytes(), pool_.stats().held_bytes);
  const auto lacking = [&] { return lacking_for(pool_, std::min(bytes, most)); };
  const bool can_page = budget.limit(pages::Store::host) > 0 ||
                        unused_promise() >= std::max<std::uint64_t>(lacking(), 1);
  if (!can_page && bytes > most) return Lent::nothing;
  // One that does not take turns waits once in a spell, and not for each of a model's tensors.
  if (!can_page_out(pool_) && activity_.look().needs_its_cache() && !lender_.is_handing_over()) {
    return borrow_now(std::max<std::uint64_t>(lacking(), 1), can_page);
  }
  Lent lent = Lent::nothing;
  queue_.in_turn({lacking, can_page}, [&](bool has_waited) {
    const bool has_room = has_waited && !budget.stands_back && lacking() == 0;
    lent = has_room ? Lent::part : borrow_now(std::max<std::uint64_t>(lacking(), 1), can_page);
  });
  return lent;
}

Lent Sharer::borrow_now(std::uint64_t bytes, bool can_page) {
  const pages::Budget& budget = pool_.budget();
  if (can_page && budget.stands_back) return Lent::nothing;
  // It would fail without room, so it waits until its lender has taken what it was given back.
  const Clock::time_point deadline = Clock::now() + timeouts.live_pages.load();
  if (budget.stands_back) {
    while (budget.stands_back && Clock::now() < deadline) std::this_thread::sleep_for(5ms);
    return Lent::part;
  }
  return ask({.bytes = bytes, .can_page = can_page});
}

void Sharer::in_turn(const std::function<void()>& fetch) {
  const gpu::OwnCalls own;
  const auto lacking = [this] {
    const std::uint64_t bytes = wanted_back(pool_);
    return bytes > 0 ? lacking_for(pool_, bytes) : 0;
  };
  // To run from the host it would have to make pages for its zeros too, such as an unused KV cache.
  const std::uint64_t cold = pool_.table().cold_bytes();
  const bool can_page =
      cold <= std::min(host_allowance(pool_), 2 * pool_.space().host_bytes_in_use());
  queue_.in_turn({lacking, can_page, can_page_out(pool_)}, [&](bool /*has_waited*/) { fetch(); });
}

void Sharer::restore_if_room(std::uint64_t bytes, const std::function<std::uint64_t()>& free_bytes,
                             const std::function<void()>& restore) {
  queue_.restore_if_room(bytes, can_page_out(pool_), free_bytes, [&] {
    restore();
    activity_.note(&Rhythm::worked);  // Even a mere question puts off the next deep sleep.
  });
}

std::string_view Sharer::turn_now() {
  if (card_.copy().standing.step != Standing::Step::none) return "waiting";
  if (!can_page_out(pool_) || pool_.paging_counters().is_asleep) return "";
  if (is_displaced(pool_)) return "displaced";
  const auto takes_turns = [&, own = card_.copy()](const Neighbour& one) {
    return one.card.id != own.id && one.card.uuid == own.uuid && one.card.holdings.can_page != 0;
  };
  if (std::ranges::none_of(neighbourhood().all(), takes_turns)) return "";
  return Clock::now() - activity_.look().worked_at() < 2 * kTick ? "working" : "idle";
}

bool Sharer::borrow_in_parts(std::uint64_t bytes) {
  if (pool_.budget().stands_back) return false;
  const std::uint64_t page = pool_.table().page_bytes();
  const std::uint64_t part = std::max(std::min(bytes, margin_on(pool_.device())), page);
  // In any mode, a program can run with these pages where they are.
  const auto has_a_part = [this, part] { return lacking_for(pool_, part) == 0; };
  return ask({.bytes = lacking_for(pool_, bytes), .can_page = true, .has_a_part = has_a_part},
             true) != Lent::nothing;
}

bool Sharer::borrow_for_driver(Sharer* own, int device, std::uint64_t bytes) {
  if (own == nullptr || !gpu::is_primary_context_open(device)) {
    // The call may be the one that opens our context, so the GPU cannot be asked what it has free.
    OwnCard& card = own_card(device);
    card.settle();
    Borrower borrower{neighbourhood(), gpu::Device::uuid_of(device), card};
    // A context cannot move, but no program can start without one.
    const bool may_be_context = !gpu::is_primary_context_open(device);
    const std::uint64_t may_owe =
        may_be_context ? excess(kUnknownNeed, card.loans().borrowed_bytes()) : 0;
    if (bytes == 0) bytes = kUnknownNeed;
    // The guard's figure for a context is generous, so a smaller loan may do.
    if (bytes == kUnknownNeed && may_owe > 0) bytes = may_owe;
    return borrower.borrow(
               {.bytes = bytes, .margin = 64_MiB, .may_owe = may_owe, .is_for_pool = false}) > 0;
  }
  return own->borrow_for_driver(bytes);
}

bool Sharer::borrow_for_driver(std::uint64_t bytes) {
  const gpu::Device& gpu = pool_.device();
  if (bytes > gpu.total_bytes()) return false;
  const std::uint64_t lacking =
      bytes > 0 ? excess(bytes, free_on(gpu)) : std::min(kUnknownNeed, gpu.total_bytes() / 16);
  // Such memory cannot move, so a recall would be met with the pool's pages. Only the driver's own
  // needs, such as a kernel's code, may go a little past that.
  std::uint64_t movable = can_move_pages(pool_) ? pool_.stats().held_bytes : 0;
  for (const pages::Backing& one : pool_.table().backing_of(pages::kEverywhere)) {
    if (one.pins > 0 && one.store == pages::Store::device)
      movable = excess(movable, one.extent.size());
  }
  const std::uint64_t most =
      excess(movable + (bytes == 0 ? kUnknownNeed : 0), card_.loans().borrowed_bytes());
  if (ask({.bytes = lacking, .may_owe = most, .is_for_pool = false}) != Lent::nothing) return true;
  // Alone its cache would have made way. That has not come back, so its live pages do.
  const std::uint64_t promised = unused_promise();
  if (promised == 0 || (bytes > 0 && promised < lacking) || !can_move_pages(pool_)) return false;
  if (make_room(pool_, std::min(promised, lacking + margin_on(gpu))) == 0) return false;
  lender_.tell_of_host_pages();
  return true;
}

/// The part of a loan of `bytes` that the pool could move to the host.
std::uint64_t Sharer::host_room_for(std::uint64_t bytes, bool is_coming_home) {
  if (!lender_.can_use_host()) return 0;
  const std::uint64_t kept = is_coming_home ? 0 : pool_.table().host_bytes();
  const std::uint64_t own_room =
      excess(host_allowance(pool_), kept + card_.loans().borrowed_bytes());
  const std::uint64_t wanted = round_up(bytes, pool_.table().page_bytes());
  return card_.host_room_for(std::min(wanted, own_room), kept);
}

Lent Sharer::ask(Borrower::Need need, bool is_coming_home) {
  card_.settle();
  need.bytes = std::max<std::uint64_t>(need.bytes, 1);
  // Pages that come home are all that is needed, and every page more would take a host page.
  need.margin = need.has_a_part ? pool_.table().page_bytes() : margin_on(pool_.device());
  need.absent_since = activity_.look().many_turns_ago();
  need.held = pool_.budget().taken(pages::Store::device);
  need.host_room = [=, this](std::uint64_t bytes) { return host_room_for(bytes, is_coming_home); };
  need.takes_turns = can_page_out(pool_);
  activity_.note(&Rhythm::was_short);
  const std::uint64_t gained = borrower_.borrow(need);
  activity_.note(&Rhythm::was_short);
  if (gained == 0) return Lent::nothing;
  // The caller is using that room, or will ask again: a fetch now would borrow it twice.
  chores_.put_off_fetching();
  return gained >= need.bytes ? Lent::all : Lent::part;
}

void Sharer::placed_on_host() {
  const moorage_stats now = pool_.stats();
  const std::uint64_t past_gpu = round_up(excess(now.live_bytes, now.held_bytes), now.page_bytes);
  const std::uint64_t on_host = std::min(past_gpu, pool_.table().host_bytes());
  card_.change_loans([&](Loans& loans) { loans.keep_promise_for(on_host); });
  lender_.tell_of_host_pages();
}

bool Sharer::claim_host(std::uint64_t bytes) {
  // Another process may have had a claim on show that it then withdrew, or may take what was lent.
  constexpr int kMostTries = 4;
  if (pool_.budget().last_resort > 0) return card_.claim_host(bytes, false);
  // New blocks must leave room to repay a loan in.
  if (pool_.budget().limit(pages::Store::host) > 0) {
    const Loans loans = card_.loans();
    const std::uint64_t wanted = pool_.budget().on_host() + bytes;
    if (wanted > loans.promised() && wanted + loans.borrowed_bytes() > host_allowance(pool_))
      return false;
  }
  const bool is_for_a_turn = can_page_out(pool_) && pool_.table().cold_bytes() > 0;
  for (int tries = 0; tries < kMostTries; ++tries) {
    if (card_.claim_host(bytes)) return true;
    // No more than that: a call costs far less than a page that must be made again.
    if (!borrower_.borrow_on_host(bytes, is_for_a_turn) && tries > 0) break;
  }
  return false;
}

}  // namespace moorage::peers
