#include "memory/paging/traffic.hpp"

#include <unistd.h>

#include <algorithm>
#include <thread>

#include "base/files.hpp"
#include "memory/paging/watcher.hpp"

namespace moorage::paging {
namespace {

/// A wait spins for this long, and then sleeps between its looks.
constexpr std::chrono::microseconds kSpinTime{500};
constexpr std::chrono::microseconds kNap{50};
constexpr std::chrono::milliseconds kFirstRest{20};

}  // namespace

Traffic::Traffic(pool::Pool& pool, Forecast& forecast)
    : pool_{pool},
      forecast_{forecast},
      pages_{pool.table().page_bytes()},
      progress_{[this](Kind kind, const Sample* sample, LaunchNumber number) {
        forecast_.note_time(kind, sample,
                            number <= link_shared_until_ || pages_.is_any_in_flight());
      }} {}

void Traffic::admit(const Work& work, const CallArguments& arguments, Launch& launch,
                    bool keeps_pages) {
  std::vector<Extent>& extents = launch.footprint.claims;
  if (gpus_ > 1 && work.kind != Work::Kind::kernel && (arguments.is_opaque || !extents.empty()) &&
      (!work.is_stream_known || gpu::device_of(work.stream) != pool_.ordinal())) {
    is_copied_elsewhere_ = true;
  }
  if (launch.step == 0) return;
  for (const auto& [pool, block] : arguments.escapes) {
    if (pool == &pool_) extents.push_back(block);
  }

  std::unique_lock lock{mutex_};
  const bool may_use_any = arguments.is_opaque || !launch.is_ours;
  const auto is_clear = [&] {
    return !(may_use_any ? pages_.is_any_in_flight() : pages_.is_any_in_flight(extents));
  };
  if (!is_clear()) {
    const auto began = Clock::now();
    ++calls_awaiting_pages_;
    has_landed_.wait(lock, is_clear);
    --calls_awaiting_pages_;
    if (progress_.is_idle()) pool_.paging_counters().stalled_ns += nanoseconds_since(began);
  }
  if (!launch.is_ours || !work.is_stream_known || gpu::Gate::has_ended()) {
    progress_.has_lost_track = true;
    return;
  }
  // Without moves beside it, the GPU's progress matters only as a sign of life.
  const std::optional<Sample> sample = forecast_.sample_for(launch);
  const bool is_small = total_size(extents) < pool_.table().page_bytes();
  if (!keeps_pages && !sample && !arguments.is_opaque && is_small) return;
  launch.marker = progress_.open(launch.step, sample);
  if (keeps_pages) {
    pages_.claim(extents, progress_.newest());
    if (arguments.is_opaque) pages_.claim_all(progress_.newest());
  }
  const bool is_time_to_poll = progress_.newest() % kLaunchesBetweenPolls == 0;
  lock.unlock();
  if (is_time_to_poll) guarded([this] { poll(); });
  if (launch.marker) launch.marker->before_launch(pool_.device().context(), work.stream);
}

void Traffic::note_escapes(const CallArguments& arguments) {
  std::unique_lock lock{mutex_};
  for (const auto& [pool, block] : arguments.escapes) {
    if (pool != &pool_) continue;
    pages_.note_escape(block);
    // The launch that follows will not name the block, and so would not wait for it.
    has_landed_.wait(lock,
                     [this, extent = block] { return !pages_.is_any_in_flight({&extent, 1}); });
  }
}

void Traffic::lose_track() {
  const std::lock_guard lock{mutex_};
  progress_.has_lost_track = true;
  is_copied_elsewhere_ = gpus_ > 1;
}

bool Traffic::is_idle() {
  const std::lock_guard lock{mutex_};
  return progress_.is_idle();
}

bool Traffic::guarded(const std::function<void()>& action) {
  const gpu::Pass pass{gpu::Passes::move, gpu::only_gpu(pool_.ordinal())};
  if (!pass) return false;
  try {
    action();
    return true;
  } catch (const CudaError& error) {
    if (gpu::is_lasting(error)) note_fault(error);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): as any other failure.
  }
  note_outcome({.obstacle = Obstacle::driver});
  return false;
}

/// The context is broken, and the program will hear that from its own next call. It may have a bug
/// of its own, but it cannot know of the other cause.
void Traffic::note_fault(const CudaError& error) {
  resets_at_work_ = UINT64_MAX;
  if (!gpu::is_bad_access(error) || !has_moved_beside_work_) return;
  static std::once_flag once;
  std::call_once(once, [] {
    write_quietly(
        STDERR_FILENO,
        "moorage: a kernel used an address with no memory behind it. Under --memory paged that can "
        "happen when a kernel reaches a moving page through an address that is not among its "
        "arguments. If the program is right without paging, run it with --memory overflow.\n");
  });
}

bool Traffic::may_move() {
  const std::lock_guard lock{mutex_};
  return !stuck_ && Clock::now() >= no_moves_until_ && gpu::Gate::rules_out_captures();
}

bool Traffic::is_stuck() {
  const std::lock_guard lock{mutex_};
  return stuck_.has_value();
}

/// A failure that passes costs little, and one that lasts is seldom tried again.
void Traffic::note_outcome(const Outcome& outcome) {
  const std::lock_guard lock{mutex_};
  if (outcome.obstacle != Obstacle::none) {
    last_rest_ = std::clamp<Clock::duration>(2 * last_rest_, kFirstRest, kRestAfterFailure);
    no_moves_until_ = std::max(no_moves_until_, Clock::now() + last_rest_);
  } else if (outcome.bytes > 0) {
    last_rest_ = {};
  }
}

void Traffic::poll() {
  const gpu::Relaxed relaxed;
  const std::lock_guard lock{mutex_};
  progress_.poll();
  static_cast<void>(may_wait());
}

bool Traffic::may_wait() {
  if (!stuck_) return true;
  gpu::Fences& fences = pool_.fences();
  fences.poll();
  if (fences.finished() < stuck_->epoch) {
    stuck_->last_seen = Clock::now();
    return false;
  }
  if (stuck_->last_seen - stuck_->since > kSoonAfter) {
    patience_ = std::min<Clock::duration>(2 * patience_, kMostPatience);
  } else {
    no_moves_until_ = Clock::now() + 8 * patience_;
  }
  stuck_.reset();
  return true;
}

/// `is_done` runs under the mutex.
bool Traffic::await(const std::function<bool()>& is_done) {
  std::unique_lock lock{mutex_};
  if (is_done()) return true;
  const gpu::Relaxed relaxed;
  if (!may_wait()) return false;
  const auto began = Clock::now();
  const LaunchNumber last_queued = progress_.newest();
  LaunchNumber seen = progress_.finished();
  for (auto deadline = began + patience_; Clock::now() < deadline;) {
    lock.unlock();
    Clock::now() - began < kSpinTime ? std::this_thread::yield()
                                     : std::this_thread::sleep_for(kNap);
    lock.lock();
    progress_.poll();
    if (is_done()) return true;
    // Work that other threads queue meanwhile does not count: it could go on for ever.
    const LaunchNumber finished = std::min(progress_.finished(), last_queued);
    if (std::exchange(seen, finished) != finished) deadline = Clock::now() + patience_;
  }
  lock.unlock();
  const Epoch epoch = gpu::Fences::now();
  const bool is_placed = pool_.fences().place(epoch);
  lock.lock();
  stuck_ = {is_placed ? epoch : Epoch::none, Clock::now(), Clock::now()};
  return false;
}

bool Traffic::await_pages(const std::vector<Extent>& wanted) {
  const auto are_here = [&] {
    return std::ranges::all_of(wanted,
                               [this](Extent page) { return pool_.table().on_host(page).empty(); });
  };
  auto last_look = Clock::now();
  const bool has_ended = await([&] {
    const auto before = std::exchange(last_look, Clock::now());
    if (progress_.is_idle()) pool_.paging_counters().stalled_ns += nanoseconds_since(before);
    return progress_.has_lost_track || are_here() ||
           (progress_.is_idle() && !pages_.is_any_in_flight());
  });
  return !has_ended || are_here();
}

Obstacle Traffic::drain(const gpu::Closing& launches) {
  if (!sees_all_work()) return Obstacle::no_guard;
  if (engine_in_use() != nullptr) return Obstacle::engine;
  if (!gpu::Gate::rules_out_captures()) return Obstacle::capture;
  update_watch();  // Another thread may be half way through engaging the pager.
  const gpu::Relaxed relaxed;
  const auto is_clear = [&] {
    return launches.wait() == gpu::Passes::none && guard_link()->unwatched_calls() == 0;
  };
  if (!await(is_clear)) return Obstacle::endless_work;
  if (const Obstacle work = wait_behind(pool_.fences()); work != Obstacle::none) return work;
  if (is_copied_elsewhere_) {
    gpu::Fences everywhere{pool_.device()};
    for (int ordinal = 0; ordinal < gpus_; ++ordinal) everywhere.cover(ordinal);
    if (const Obstacle copies = wait_behind(everywhere); copies != Obstacle::none) return copies;
    is_copied_elsewhere_ = false;
  }
  const std::lock_guard lock{mutex_};
  progress_.poll();
  progress_.has_lost_track = false;
  return Obstacle::none;
}

Obstacle Traffic::wait_behind(gpu::Fences& fences) {
  const Epoch epoch = gpu::Fences::now();
  if (!fences.place(epoch)) return fences.can_place() ? Obstacle::capture : Obstacle::no_guard;
  const auto has_drained = [&] {
    fences.poll();
    return fences.finished() >= epoch;
  };
  return await(has_drained) ? Obstacle::none : Obstacle::endless_work;
}

bool Traffic::outwait(Obstacle obstacle, Clock::time_point began, Clock::duration patience) {
  if (Clock::now() >= began + patience) return false;
  if (obstacle == Obstacle::capture) {
    std::this_thread::yield();
    return !gpu::Gate::may_be_own_capture() &&
           gpu::BetweenCaptures{began + patience - Clock::now()};
  }
  while (obstacle == Obstacle::endless_work) {
    std::this_thread::sleep_for(std::chrono::milliseconds{1});
    const gpu::OwnCalls own;
    if (!guarded([this] { poll(); })) return false;
    const std::lock_guard lock{mutex_};
    if (!stuck_) return true;
    // So a kernel that never ends costs only the first caller this wait.
    if (Clock::now() >= std::min(began, stuck_->since) + patience) return false;
  }
  return false;
}

Moves Traffic::take_off(std::size_t room, Mover::Orders& orders) {
  const std::lock_guard lock{mutex_};
  if (progress_.has_lost_track || calls_awaiting_pages_ > 0) return {};
  const auto is_unused = [this](PageId page) {
    return pages_.is_unclaimed(page, progress_.finished()) && pool_.table().is_whole(page);
  };
  Moves moves = forecast_.plan(room, {.lag = progress_.lag(forecast_.latest_step()),
                                      .batch = kPagesPerBatch,
                                      .works_ahead = true,
                                      .may_move = is_unused});
  if (moves.in.empty()) return {};
  pages_.take_off(moves);
  has_moved_beside_work_ = true;
  orders.finished = progress_.finished_epoch();
  orders.landed = [this](PageId page) {
    const std::lock_guard landing{mutex_};
    pages_.land(page);
    has_landed_.notify_all();
  };
  return moves;
}

void Traffic::land_all() {
  const std::lock_guard lock{mutex_};
  pages_.land_all();
  has_landed_.notify_all();
  link_shared_until_ =
      std::min(progress_.newest(), progress_.finished() + 2 * kLaunchesBetweenPolls);
}

}  // namespace moorage::paging
