// The pager's own thread: moving pages ahead of need, and ending the paging when the pressure ends.
#include <pthread.h>

#include <algorithm>

#include "base/quiet_thread.hpp"
#include "memory/paging/pager.hpp"
#include "memory/paging/tuning.hpp"
#include "memory/paging/watcher.hpp"

namespace moorage::paging {

using pages::Store;

void Pager::engage() {
  if (is_engaged_) return;
  {
    const std::lock_guard lock{mutex_};
    progress_.has_lost_track = true;
    is_copied_elsewhere_ = gpus_ > 1;
    is_engaged_ = has_been_engaged_ = true;
    change(Phase::resting, Phase::working);
    last_pressure_ = Clock::now();
  }
  update_watch();
  gpu::if_possible(
      [this] { std::call_once(has_thread_, [this] { start_quiet_thread([this] { run(); }); }); });
  has_work_.notify_one();
}

/// Needs `moving_`.
void Pager::disengage() {
  is_engaged_ = false;
  // An allocation that took host pages just now found it still engaged.
  if (host_bytes() > 0) engage();
  update_watch();
}

void Pager::begin_closing() {
  const std::lock_guard moving{moving_};
  if (phase_ != Phase::stopped) phase_ = Phase::closing;
}

void Pager::stop() {
  const std::lock_guard moving{moving_};
  // A fault that ended the program may not have been seen yet.
  if (has_moved_beside_work_ && phase_ == Phase::working) {
    guarded([this] {
      const gpu::Device::Scope scope{pool_.device()};
      mover_.check_context();
    });
  }
  phase_ = Phase::stopped;
}

void Pager::run() {
  pthread_setname_np(pthread_self(), "moorage-pager");
  const gpu::OwnCalls own;
  std::uint64_t last_step = 0;
  Clock::time_point last_move;
  for (auto next_look = Clock::now(); phase_ != Phase::stopped;) {
    bool has_moved = false;
    if (const std::lock_guard moving{moving_}; is_engaged_ && phase_ == Phase::working) {
      guarded([&] {
        poll();
        if (Clock::now() >= next_look) {
          next_look = Clock::now() + kLookPeriod;
          look_around();
        }
        has_moved = mode_ == Mode::paged && is_engaged_ && move_ahead();
      });
    }
    Lock lock{mutex_};
    const bool is_active =
        std::exchange(last_step, history_.now()) != history_.now() || !progress_.is_idle();
    if (!is_engaged_) {
      has_work_.wait(lock, [this] { return is_engaged_.load(); });
    } else if (has_moved) {
      last_move = Clock::now();
      // Long enough for a thread that wants `moving_` to get it.
      has_work_.wait_for(lock, std::chrono::microseconds{20});
    } else if (mode_ == Mode::paged && is_active && phase_ == Phase::working) {
      has_work_.wait_for(lock,
                         Clock::now() - last_move < kLookPeriod ? kPlanPeriod : 4 * kPlanPeriod);
    } else {
      has_work_.wait_for(lock, kLookPeriod);
    }
  }
}

/// Needs `moving_`. True if it moved any.
bool Pager::move_ahead() {
  if (engine_in_use() != nullptr) return false;
  Lock lock{mutex_};
  if (progress_.has_lost_track || calls_awaiting_pages_ > 0 || is_displaced_ || stuck_ ||
      Clock::now() < no_moves_until_ || !sees_all_work() || !gpu::CaptureGate::is_surely_open()) {
    return false;
  }
  const Ticket finished = progress_.finished();
  const Moves moves =
      plan(outlook(), placement(),
           {.lag = progress_.lag(history_.now()),
            .batch = kPagesPerBatch,
            .works_ahead = true,
            .may_move = [&](PageId page) {
              return claims_.is_unclaimed(page, finished) && pool_.table().is_whole(page);
            }});
  if (moves.in.empty()) return false;
  const gpu::CaptureGate::Pass between_captures = gpu::capture_gate().pass();  // As a standstill.
  if (!between_captures) return false;
  const Mover::Orders orders{.finished = progress_.finished_epoch(), .landed = [this](PageId page) {
                               const std::lock_guard landing{mutex_};
                               claims_.land(page);
                               has_landed_.notify_all();
                             }};
  claims_.take_off(moves);
  lock.unlock();

  has_moved_beside_work_ = true;
  is_all_unchanged_ = false;
  Outcome outcome;
  guarded([&] {
    const auto scope = pool_.enter();
    outcome = mover_.move(moves, orders);
    if (room_ > 0) room_ = pool_.space().room(pages::Store::device) / page_bytes_;
  });
  lock.lock();
  claims_.land_all();
  has_landed_.notify_all();
  link_shared_until_ =
      std::min(progress_.newest(), progress_.finished() + 2 * kLaunchesBetweenPolls);
  if (outcome.obstacle != Obstacle::none) {
    rest_after_failure();
  } else if (outcome.bytes > 0) {
    last_rest_ = {};
  }
  return outcome.bytes > 0;
}

/// Needs `moving_`.
void Pager::look_around() {
  if (is_displaced_) return;
  std::uint64_t reachable = 0;
  double rate = 0;
  {
    const auto scope = pool_.enter();
    const std::uint64_t room = pool_.space().room(pages::Store::device);
    room_ = room / page_bytes_;
    // The spares count in both.
    reachable =
        pool_.budget().taken(Store::device) + room - pool_.space().spare_bytes(Store::device);
    if (host_bytes() > 0) {
      pool_.space().stock(Store::host, kSpareHostPages * page_bytes_);
      if (link_probes_ < kLinkProbes) {
        ++link_probes_;
        rate = mover_.measure_link();
      }
    }
  }
  Lock lock{mutex_};
  link_rate_ = std::max(link_rate_, rate);
  const std::uint64_t live = std::max(std::exchange(most_live_, 0), pool_.stats().live_bytes);
  if (live > reachable) last_pressure_ = Clock::now();
  if (host_bytes() > 0 && (Clock::now() - last_pressure_ < calm_needed_ || stuck_)) return;
  last_pressure_ = Clock::now();
  lock.unlock();
  settle();
}

/// Needs `moving_`.
void Pager::settle() {
  if (host_bytes() > 0) {
    calm_needed_ = std::min<Clock::duration>(2 * calm_needed_, kLongestCalm);
    bring_in(false);
  }
  if (host_bytes() > 0) return;
  if (!pool_.space().keeps_host_pages) {
    const auto scope = pool_.enter();
    pool_.space().release_spares(Store::host);
  }
  disengage();
}

}  // namespace moorage::paging
