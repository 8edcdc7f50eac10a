#include "memory/paging/residency.hpp"

#include <algorithm>

#include "memory/paging/watcher.hpp"

namespace moorage::paging {

using pages::Store;

namespace {

/// The call that needs the memory in one piece fails otherwise.
constexpr std::chrono::seconds kPatienceToJoin{60};

// Split pages may have less memory than whole ones, and the program's own may have more.

std::uint64_t bytes_in(const pool::PageTable& table, Store store,
                       const std::vector<PageId>& pages) {
  std::uint64_t bytes = 0;
  for (const PageId page : pages) bytes += table.movable_bytes(page, store);
  return bytes;
}

/// Keeps the fewest of the first pages that come to `bytes`. False if all do not.
bool keep_at_least(const pool::PageTable& table, Store store, std::vector<PageId>& pages,
                   std::uint64_t bytes) {
  std::size_t count = 0;
  while (count < pages.size() && bytes > 0) {
    bytes = excess(bytes, table.movable_bytes(pages[count++], store));
  }
  pages.resize(count);
  return bytes == 0;
}

void keep_what_fits(const pool::PageTable& table, Store store, std::vector<PageId>& pages,
                    std::uint64_t room) {
  std::size_t count = 0;
  for (const PageId page : pages) {
    const std::uint64_t bytes = table.movable_bytes(page, store);
    if (bytes > room) continue;
    room -= bytes;
    pages[count++] = page;
  }
  pages.resize(count);
}

}  // namespace

Residency::Residency(pool::Pool& pool, Mode mode, Forecast& forecast, Traffic& traffic,
                     std::function<void()> on_engaged)
    : pool_{pool},
      space_{pool.space()},
      forecast_{forecast},
      traffic_{traffic},
      on_engaged_{std::move(on_engaged)},
      mode_{mode},
      mover_{space_, pool.paging_counters()} {}

void Residency::enter(State state) {
  state_ = state;
  pool_.paging_counters().is_asleep = state == State::asleep;
}

void Residency::engage() {
  for (State state = state_; state < State::paging;) {
    if (!state_.compare_exchange_strong(state, State::paging)) continue;
    traffic_.note_work();
    update_watch();
    on_engaged_();
    return;
  }
}

void Residency::disengage() {
  traffic_.lose_track();
  enter(State::at_home);
  // An allocation that took host pages just now found it still engaged.
  if (host_bytes() > 0) engage();
  update_watch();
}

void Residency::allow_overflow() {
  Mode before = Mode::device;
  if (!mode_.compare_exchange_strong(before, Mode::overflow)) return;
  pool_.allow_overflow(true);
  update_watch();
}

Outcome Residency::in_standstill(const Moving& /*moving*/, const std::function<Outcome()>& action) {
  const gpu::OwnCalls own;
  Outcome outcome{.obstacle = Obstacle::driver};
  traffic_.guarded([&] {
    engage();
    const gpu::Closing launches{gpu::Passes::work | gpu::Passes::lookup,
                                gpu::only_gpu(pool_.ordinal())};
    // A call that was counted before this but is held at the gate adds to it when it goes on.
    const auto work_so_far = [] { return guard_link()->calls_so_far() + gpu::Gate::work_so_far(); };
    const std::uint64_t at_last_standstill = std::exchange(work_at_standstill_, work_so_far());
    // False meanwhile, since the drain may throw.
    const bool was_unchanged = std::exchange(is_all_unchanged_, false);
    const Obstacle obstacle = traffic_.drain(launches);
    is_all_unchanged_ = was_unchanged && work_so_far() == at_last_standstill;
    // Captured work needs no pass, yet the driver looks up a captured copy's addresses.
    const gpu::BetweenCaptures between_captures;
    if (obstacle != Obstacle::none || !between_captures) {
      outcome.obstacle = obstacle != Obstacle::none ? obstacle : Obstacle::capture;
      return;
    }
    const auto began = Traffic::Clock::now();
    const auto scope = pool_.device().enter();
    outcome = action();
    if (!is_asleep()) pool_.paging_counters().stalled_ns += nanoseconds_since(began);
  });
  return outcome;
}

Outcome Residency::move_drained(const Moves& moves, bool gives_back) {
  const Outcome outcome =
      mover_.move(moves, {.finished = Epoch::all,
                          .is_all_unchanged = std::exchange(is_all_unchanged_, true),
                          .gives_back = gives_back});
  // What the program has mapped itself may leave more room than a page when it goes.
  if (room_ > 0 || space_.table().program_bytes(Store::host) > 0) note_room();
  forecast_.note_pages_moved();
  traffic_.note_outcome(outcome);
  return outcome;
}

Outcome Residency::send_out(std::uint64_t bytes, State then) {
  return in_standstill(lock(), [&] {
    const std::uint64_t before = space_.budget().taken(Store::device);
    const auto returned = [&] { return excess(before, space_.budget().taken(Store::device)); };
    pool_.area().unmap_free(Store::host, UINT64_MAX);
    pool_.area().unmap_free(Store::device, bytes);
    space_.release_spares(Store::device, excess(space_.spare_bytes(Store::device), bytes));

    Moves moves{.out = forecast_.coldest_first(Store::device)};
    const std::uint64_t lacking = excess(std::min(bytes, before), returned());
    keep_at_least(space_.table(), Store::device, moves.out, lacking);
    auto [moved, obstacle] = move_drained(moves, true);
    if (moved > 0 && then >= State::displaced) space_.keeps_host_pages = true;
    if (moved > 0 || (then == State::asleep && obstacle == Obstacle::none)) {
      enter(std::max(state_.load(), then));
    }
    if (obstacle == Obstacle::none && moved < lacking) obstacle = Obstacle::pinned;
    room_ = 0;
    return Outcome{returned(), obstacle};
  });
}

Outcome Residency::wake() {
  if (!is_displaced() && host_bytes() == 0) return {};
  const Moving moving = lock();
  const Outcome outcome = in_standstill(moving, [this] { return bring_in(true); });
  // Whatever has happened, the program goes on: from the host if it must.
  if (is_displaced()) enter(State::paging);
  return outcome;
}

Outcome Residency::bring_in(bool may_borrow) {
  const pages::Budget& budget = space_.budget();
  for (std::uint64_t total = 0;;) {
    pool_.area().unmap_free(Store::host, UINT64_MAX);
    pool_.area().unmap_free(Store::device, excess(host_bytes(), space_.room(Store::device)));
    Moves moves{.in = forecast_.coldest_first(Store::host)};
    std::ranges::reverse(moves.in);
    const std::uint64_t wanted = bytes_in(space_.table(), Store::host, moves.in);
    // Split pages can use room that is less than a whole page.
    const std::uint64_t room =
        space_.spare_bytes(Store::device) + budget.room(Store::device, pool::kSmallestPage);
    keep_what_fits(space_.table(), Store::host, moves.in, room);
    const auto [moved, obstacle] = move_drained(moves);
    total += moved;
    if (obstacle != Obstacle::none && obstacle != Obstacle::full_device) return {total, obstacle};
    if (moved >= wanted) return {total};
    const std::uint64_t allowed = excess(budget.limit(Store::device), budget.taken(Store::device));
    const std::uint64_t lacking = std::min(round_up(wanted - moved, space_.page_bytes()),
                                           round_down(allowed, space_.page_bytes()));
    if (lacking == 0 || !may_borrow || !pool_.provider().borrow_in_parts(lacking)) {
      return {total, Obstacle::full_device};
    }
  }
}

void Residency::pin_at_home(Extent pages, const std::function<void()>& pin) {
  if (is_displaced()) wake();
  const Moving moving = lock();
  if (is_engaged() && !space_.table().on_host(pages).empty()) {
    Moves moves{.in = space_.table().unpinned(Store::host)};
    std::erase_if(moves.in, [&](PageId page) {
      return !pages.overlaps(extent_of(page, space_.page_bytes()));
    });
    if (!moves.in.empty()) in_standstill(moving, [&] { return bring_home(moves, pages); });
  }
  pin();
}

/// It does nothing if the GPU cannot hold all of `moves.in`.
Outcome Residency::bring_home(Moves moves, Extent wanted) {
  moves.out = forecast_.coldest_first(Store::device);
  std::erase_if(moves.out,
                [&](PageId page) { return wanted.overlaps(extent_of(page, space_.page_bytes())); });
  const std::uint64_t lacking =
      excess(bytes_in(space_.table(), Store::host, moves.in), space_.room(Store::device));
  if (!keep_at_least(space_.table(), Store::device, moves.out, lacking)) return {};
  return move_drained(moves);
}

void Residency::split_pages(std::chrono::seconds patience,
                            const std::function<void(const pool::Splitter&)>& action) {
  rearrange(patience, [&] {
    action([&](PageId page, const std::vector<Extent>& kept) { return mover_.split(page, kept); });
  });
}

void Residency::join(Extent extent) {
  const auto is_in_pieces = [&] {
    const Moving moving = lock();  // It may be on its way out as pieces.
    return space_.table().backing_of(extent).size() > 1;
  };
  if (!is_in_pieces()) return;
  if (is_displaced()) wake();
  rearrange(kPatienceToJoin, [&] { mover_.join(extent); });
}

void Residency::rearrange(std::chrono::seconds patience, const std::function<void()>& action) {
  const auto try_once = [&] {
    return in_standstill(lock(), [&] {
      action();
      return Outcome{};
    });
  };
  const bool was_engaged = is_engaged();
  const auto began = Traffic::Clock::now();
  while (traffic_.outwait(try_once().obstacle, began, patience)) {
  }
  const Moving moving = lock();
  if (!was_engaged && state_ == State::paging) disengage();
}

void Residency::with_stand_ins(std::span<const StandIn> stand_ins,
                               const std::function<void()>& action) {
  const Moving moving = lock();
  if (!StandInPages::are_needed(space_, stand_ins)) {
    action();
    return;
  }
  in_standstill(moving, [&] {
    StandInPages mapped{space_};
    if (mapped.map(stand_ins)) action();
    return Outcome{};
  });
}

void Residency::check_for_fault() {
  const Moving moving = lock();
  if (!traffic_.has_moved_beside_work() || traffic_.has_lost_context()) return;
  traffic_.guarded([this] {
    const gpu::Device::Scope scope{pool_.device()};
    mover_.check_context();
  });
}

void Residency::fetch(const Moving& moving) {
  const auto plan_now = [this] { return forecast_.plan(room_, {.batch = kPagesPerDrain}); };
  if (!is_engaged() || plan_now().in.empty()) return;
  // A drain also tells more of what each kind costs, so the plan is made again after it.
  in_standstill(moving, [&] {
    note_room();
    return move_drained(plan_now());
  });
}

bool Residency::move_beside_work(const Moving& /*moving*/) {
  if (state_ != State::paging || engine_in_use() != nullptr || !sees_all_work() ||
      !traffic_.may_move()) {
    return false;
  }
  const gpu::BetweenCaptures between_captures{{}, gpu::Passes::lookup};
  Mover::Orders orders;
  const Moves moves = between_captures ? traffic_.take_off(room_, orders) : Moves{};
  if (moves.in.empty()) return false;

  is_all_unchanged_ = false;
  Outcome outcome;
  traffic_.guarded([&] {
    const auto scope = pool_.device().enter();
    outcome = mover_.move(moves, orders);
    if (room_ > 0) note_room();
  });
  traffic_.note_outcome(outcome);
  traffic_.land_all();
  return outcome.bytes > 0;
}

std::uint64_t Residency::refresh_room(const Moving& /*moving*/) {
  const auto scope = pool_.device().enter();
  const std::uint64_t room = space_.room(Store::device);
  room_ = room / space_.page_bytes();
  // The spares count in both.
  const std::uint64_t reachable =
      pool_.budget().taken(Store::device) + room - space_.spare_bytes(Store::device);
  if (host_bytes() == 0) return reachable;
  space_.stock(Store::host, kSpareHostPages * space_.page_bytes());
  if (link_probes_ < kLinkProbes) {
    ++link_probes_;
    forecast_.note_link_rate(mover_.measure_link());
  }
  return reachable;
}

void Residency::settle(const Moving& moving) {
  if (host_bytes() > 0) in_standstill(moving, [this] { return bring_in(false); });
  if (host_bytes() > 0) return;
  if (!space_.keeps_host_pages) {
    const auto scope = pool_.device().enter();
    space_.release_spares(Store::host);
  }
  disengage();
}

}  // namespace moorage::paging
