// How the pager waits for the GPU, and what it does when the driver fails.
#include <unistd.h>

#include <algorithm>
#include <thread>

#include "base/files.hpp"
#include "driver/gpu/capture_gate.hpp"
#include "memory/paging/pager.hpp"
#include "memory/paging/tuning.hpp"
#include "memory/paging/watcher.hpp"

namespace moorage::paging {
namespace {

/// A wait spins for this long, and then sleeps between its looks.
constexpr std::chrono::microseconds kSpinTime{500};
constexpr std::chrono::microseconds kNap{50};
constexpr std::chrono::milliseconds kFirstRest{20};

}  // namespace

Pager::Standstill::Standstill(Pager& pager) : pager_{pager}, closed_{gate()} {
  // A call that was counted before this but is held at the gate adds an entry when it goes on.
  const auto work_so_far = [] { return calls_so_far() + gate().entries(); };
  const std::uint64_t at_last_standstill = std::exchange(pager.work_at_standstill_, work_so_far());
  // False meanwhile, since the drain may throw.
  const bool was_unchanged = std::exchange(pager.is_all_unchanged_, false);
  obstacle = pager.drain();
  // Captured work does not pass the gate, yet the driver looks up a captured copy's addresses.
  if (obstacle == Obstacle::none) {
    between_captures_ = gpu::capture_gate().pass();
    if (!between_captures_) obstacle = Obstacle::capture;
  }
  pager.is_all_unchanged_ = was_unchanged && work_so_far() == at_last_standstill;
  began_ = Clock::now();
}

Pager::Standstill::~Standstill() {
  if (!pager_.is_asleep())
    pager_.pool_.paging_counters().stalled_ns += nanoseconds_in(Clock::now() - began_);
}

/// The gate is closed.
Obstacle Pager::drain() {
  if (!sees_all_work()) return Obstacle::no_guard;
  if (engine_in_use() != nullptr) return Obstacle::engine;
  if (!gpu::CaptureGate::is_surely_open()) return Obstacle::capture;
  if (phase_ == Phase::closing) return Obstacle::driver;
  update_watch();  // Another thread may be half way through `engage`.
  const gpu::OwnCalls own;
  const gpu::Relaxed relaxed;
  if (!await([] { return gate().is_empty() && !has_unwatched_calls(); }))
    return Obstacle::endless_work;
  if (const Obstacle own_work = wait_behind(pool_.fences()); own_work != Obstacle::none)
    return own_work;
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

Obstacle Pager::wait_behind(gpu::Fences& fences) {
  const gpu::Epoch epoch = gpu::Fences::now();
  if (!fences.place(epoch)) return fences.can_place() ? Obstacle::capture : Obstacle::no_guard;
  const auto has_drained = [&] {
    fences.poll();
    return fences.finished() >= epoch;
  };
  return await(has_drained) ? Obstacle::none : Obstacle::endless_work;
}

/// A failure that passes costs little, and one that lasts is seldom tried again. Needs `mutex_`.
void Pager::rest_after_failure() {
  last_rest_ = std::clamp<Clock::duration>(2 * last_rest_, kFirstRest, kRestAfterFailure);
  no_moves_until_ = std::max(no_moves_until_, Clock::now() + last_rest_);
}

/// False while work that was given up on has not finished. Needs `mutex_` and a `Relaxed`.
bool Pager::may_wait() {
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

/// Asks `is_done`, under `mutex_`, until it is true or the GPU has shown no progress for too long.
bool Pager::await(const std::function<bool()>& is_done) {
  Lock lock{mutex_};
  if (is_done()) return true;
  const gpu::Relaxed relaxed;
  if (!may_wait()) return false;
  const auto began = Clock::now();
  const Ticket last_queued = progress_.newest();
  Ticket seen = progress_.finished();
  for (auto deadline = began + patience_; Clock::now() < deadline;) {
    lock.unlock();
    if (Clock::now() - began < kSpinTime) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(kNap);
    }
    lock.lock();
    progress_.poll();
    if (is_done()) return true;
    // Work that other threads queue meanwhile does not count: it could go on for ever.
    const Ticket finished = std::min(progress_.finished(), last_queued);
    if (std::exchange(seen, finished) != finished) deadline = Clock::now() + patience_;
  }
  lock.unlock();
  const gpu::Epoch epoch = gpu::Fences::now();
  const bool is_placed = pool_.fences().place(epoch);
  lock.lock();
  stuck_ = {is_placed ? epoch : 0, Clock::now(), Clock::now()};
  return false;
}

void Pager::poll() {
  const gpu::Relaxed relaxed;
  const std::lock_guard lock{mutex_};
  progress_.poll();
  static_cast<void>(may_wait());
}

bool Pager::guarded(const std::function<void()>& action) {
  try {
    action();
    return true;
  } catch (const CudaError& error) {
    if (gpu::is_lasting(error)) note_fault(error);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): as any other failure.
  }
  const std::lock_guard lock{mutex_};
  rest_after_failure();
  return false;
}

/// The context is broken, and the program will hear that from its own next call. It may have a bug
/// of its own, but it cannot know of the other cause.
void Pager::note_fault(const CudaError& error) {
  change(Phase::working, Phase::resting);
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

}  // namespace moorage::paging
