// Moving pages on command: for sleep, for another process, and home again.
#include <algorithm>

#include "memory/paging/pager.hpp"
#include "memory/paging/tuning.hpp"
#include "memory/paging/watcher.hpp"

namespace moorage::paging {

using pages::Store;

namespace {

// Split pages may have less memory than whole ones.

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

/// What pages that come to the GPU may take, which for split ones need not be whole pages.
std::uint64_t room_for_moves(pool::Pool& pool) {
  return pool.space().spare_bytes(Store::device) +
         pool.budget().room(Store::device, pool::kSmallestPage);
}

}  // namespace

Outcome Pager::command(const std::function<Outcome()>& action) {
  const gpu::OwnCalls own;
  const std::lock_guard moving{moving_};
  Outcome outcome{.obstacle = Obstacle::driver};
  if (phase_ == Phase::stopped) return outcome;
  engage();
  guarded([&] { outcome = action(); });
  return outcome;
}

Outcome Pager::evict(std::uint64_t bytes) {
  return command([&] { return send_out(bytes, Reason::another_process); });
}

Outcome Pager::make_room(std::uint64_t bytes) {
  return command([&] { return send_out(bytes, Reason::this_process); });
}

Outcome Pager::sleep() {
  return command([&] { return send_out(UINT64_MAX, Reason::sleep); });
}

Outcome Pager::wake() {
  if (!is_displaced_ && host_bytes() == 0) return {};
  return command([&] {
    Outcome outcome{.obstacle = Obstacle::driver};
    // Whatever happens, the program goes on: from the host if it must.
    guarded([&] { outcome = bring_in(true); });
    is_displaced_ = false;
    pool_.paging_counters().is_asleep = false;
    return outcome;
  });
}

void Pager::pin_at_home(Extent pages, const std::function<void()>& pin) {
  if (is_displaced_) wake();
  const std::lock_guard moving{moving_};
  if (is_engaged_ && phase_ != Phase::stopped) guarded([&] { bring_home(pages); });
  pin();
}

void Pager::with_disguises(std::span<const Disguise> disguises,
                           const std::function<void()>& action) {
  const std::lock_guard moving{moving_};
  if (!DisguisedPages::are_needed(pool_.table(), disguises)) {
    action();
    return;
  }
  if (phase_ == Phase::stopped) return;
  const gpu::OwnCalls own;
  engage();
  guarded([&] {
    const Standstill standstill{*this};
    if (standstill.obstacle != Obstacle::none) return;
    const auto scope = pool_.enter();
    DisguisedPages disguised{pool_.space()};
    if (disguised.put_on(disguises)) action();
  });
}

/// Needs `moving_`. It does nothing if the GPU cannot hold them all.
void Pager::bring_home(Extent wanted) {
  if (pool_.table().on_host(wanted).empty()) return;
  const auto is_wanted = [wanted](PageId page) {
    return wanted.start <= page && page < wanted.end;
  };
  Moves moves{.in = pool_.table().unpinned(Store::host)};
  std::erase_if(moves.in, std::not_fn(is_wanted));
  if (moves.in.empty()) return;

  const gpu::OwnCalls own;
  const Standstill standstill{*this};
  if (standstill.obstacle != Obstacle::none) return;
  const auto scope = pool_.enter();
  {
    const std::lock_guard lock{mutex_};
    moves.out = coldest_first(outlook(), pool_.table().unpinned(Store::device));
  }
  std::erase_if(moves.out, is_wanted);
  const std::uint64_t lacking = excess(bytes_in(pool_.table(), Store::host, moves.in),
                                       pool_.space().room(pages::Store::device));
  if (!keep_at_least(pool_.table(), Store::device, moves.out, lacking)) return;
  move_drained(moves, false);
}

void Pager::allow_overflow() {
  Mode before = Mode::device;
  if (!mode_.compare_exchange_strong(before, Mode::overflow)) return;
  pool_.allow_overflow(true);
  update_watch();
}

/// Needs `moving_`.
Outcome Pager::send_out(std::uint64_t bytes, Reason reason) {
  const Standstill standstill{*this};
  if (standstill.obstacle != Obstacle::none) return {.obstacle = standstill.obstacle};
  const auto scope = pool_.enter();
  const pool::Budget& budget = pool_.budget();
  const std::uint64_t before = budget.taken(Store::device);
  const auto returned = [&] { return excess(before, budget.taken(Store::device)); };
  pool_.area().unmap_free(Store::host, UINT64_MAX);
  pool_.area().unmap_free(Store::device, bytes);
  pool_.space().release_spares(Store::device);

  Moves moves;
  {
    const std::lock_guard lock{mutex_};
    moves.out = coldest_first(outlook(), pool_.table().unpinned(Store::device));
  }
  const std::uint64_t lacking = excess(std::min(bytes, before), returned());
  keep_at_least(pool_.table(), Store::device, moves.out, lacking);
  Outcome outcome = move_drained(moves, true);
  if (outcome.bytes > 0 && reason != Reason::this_process)
    is_displaced_ = pool_.space().keeps_host_pages = true;
  if (reason == Reason::sleep && (outcome.bytes > 0 || outcome.obstacle == Obstacle::none)) {
    pool_.paging_counters().is_asleep = is_displaced_ = true;
  }
  if (outcome.obstacle == Obstacle::none && outcome.bytes < lacking)
    outcome.obstacle = Obstacle::pinned;
  outcome.bytes = returned();
  room_ = 0;
  return outcome;
}

/// Needs `moving_`.
Outcome Pager::bring_in(bool may_borrow) {
  const Standstill standstill{*this};
  if (standstill.obstacle != Obstacle::none) return {.obstacle = standstill.obstacle};
  const pool::Budget& budget = pool_.budget();
  Outcome total;
  for (;;) {
    std::uint64_t lacking = 0;
    {
      const auto scope = pool_.enter();
      pool_.area().unmap_free(Store::host, UINT64_MAX);
      pool_.area().unmap_free(Store::device,
                              excess(host_bytes(), pool_.space().room(pages::Store::device)));
      Moves moves;
      {
        const std::lock_guard lock{mutex_};
        moves.in = coldest_first(outlook(), pool_.table().unpinned(Store::host));
      }
      std::ranges::reverse(moves.in);
      const std::uint64_t wanted = bytes_in(pool_.table(), Store::host, moves.in);
      if (keep_at_least(pool_.table(), Store::host, moves.in, room_for_moves(pool_) + 1))
        moves.in.pop_back();
      const Outcome outcome = move_drained(moves, false);
      total = {total.bytes + outcome.bytes, outcome.obstacle};
      if (outcome.obstacle != Obstacle::none && outcome.obstacle != Obstacle::full_device)
        return total;
      const std::uint64_t allowed =
          excess(budget.limit(Store::device), budget.taken(Store::device));
      lacking = std::min(round_up(excess(wanted, outcome.bytes), page_bytes_),
                         round_down(allowed, page_bytes_));
      total.obstacle = wanted > outcome.bytes ? Obstacle::full_device : Obstacle::none;
    }
    if (lacking == 0 || !may_borrow || !pool_.observer().borrow_in_parts(lacking)) return total;
  }
}

/// Needs a `Standstill`.
Outcome Pager::move_drained(const Moves& moves, bool gives_back) {
  const Outcome outcome =
      mover_.move(moves, {.finished = UINT64_MAX,
                          .is_all_unchanged = std::exchange(is_all_unchanged_, true),
                          .gives_back = gives_back});
  if (room_ > 0) room_ = pool_.space().room(pages::Store::device) / page_bytes_;
  const std::lock_guard lock{mutex_};
  horizon_until_ = 0;
  if (outcome.obstacle != Obstacle::none) {
    rest_after_failure();
  } else if (outcome.bytes > 0) {
    last_rest_ = {};
  }
  return outcome;
}

}  // namespace moorage::paging
