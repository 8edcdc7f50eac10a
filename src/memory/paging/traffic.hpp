#pragma once

#include "driver/gpu/gate.hpp"
#include "memory/pages/mover.hpp"
#include "memory/paging/forecast.hpp"
#include "memory/paging/pages_in_use.hpp"
#include "memory/paging/tuning.hpp"

namespace moorage::paging {

using pages::Mover;
using pages::Obstacle;
using pages::Outcome;

/// Keeps a pool's launches and its moving pages apart: it knows which launches are unfinished, and
/// which pages they use or wait for. Thread-safe.
///
/// Every wait for the GPU is bounded. When one fails, or the driver does, pages stay where they are
/// for a while, which is slow but right.
class Traffic {
 public:
  using Clock = std::chrono::steady_clock;

  Traffic(pool::Pool& pool, Forecast& forecast);

  // ---- Launches

  /// Waits until none of the launch's pages is moving, and marks it. With `keeps_pages`, they may
  /// not move until it has finished. Needs a pass for work.
  void admit(const Work& work, const CallArguments& arguments, Launch& launch, bool keeps_pages);
  /// Keeps the blocks whose addresses have escaped where they are.
  void note_escapes(const CallArguments& arguments);
  /// Launches will go by unseen.
  void lose_track();
  [[nodiscard]] bool is_idle();

  // ---- Calling the driver

  /// Runs `action` with a pass for moves. False if that was refused, or the action failed.
  bool guarded(const std::function<void()>& action);
  /// Whether the primary context has ended or failed since the last `note_work`.
  [[nodiscard]] bool has_lost_context() const { return resets_at_work_ != resets(); }
  void note_work() { resets_at_work_ = resets(); }
  /// False for a while after a failure, and while work that was given up on has not finished.
  [[nodiscard]] bool may_move();
  [[nodiscard]] bool is_stuck();
  void note_outcome(const Outcome& outcome);

  // ---- Waits. All but the last need `guarded`.

  /// Asks the driver which launches have finished.
  void poll();
  /// Asks `is_done` until it is true or the GPU has shown no progress for too long.
  [[nodiscard]] bool await(const std::function<bool()>& is_done);
  /// Waits for pages that move beside running work. False if the GPU runs out of work first.
  [[nodiscard]] bool await_pages(const std::vector<Extent>& wanted);
  /// Waits for the passes that `launches` has closed the gate to, and then for all queued work.
  [[nodiscard]] Obstacle drain(const gpu::Closing& launches);
  /// Waits for what a drain has met to pass, with the gate open. True if another try is worth it.
  [[nodiscard]] bool outwait(Obstacle obstacle, Clock::time_point began, Clock::duration patience);

  // ---- Moves beside running work

  /// Plans moves of pages that no unfinished launch uses. Launches that need one of them wait until
  /// `orders.landed` has heard of it, or until `land_all`.
  [[nodiscard]] Moves take_off(std::size_t room, Mover::Orders& orders);
  void land_all();
  [[nodiscard]] bool has_moved_beside_work() const { return has_moved_beside_work_; }

 private:
  [[nodiscard]] std::uint64_t resets() const { return gpu::Context::resets_of(pool_.ordinal()); }
  [[nodiscard]] Obstacle wait_behind(gpu::Fences& fences);
  /// False while work that was given up on has not finished. Needs the mutex and a `Relaxed`.
  [[nodiscard]] bool may_wait();
  void note_fault(const CudaError& error);

  pool::Pool& pool_;
  Forecast& forecast_;
  const int gpus_ = gpu::Device::count();
  /// Another GPU may have a copy of our pages queued. That needs no peer access, so the pool's own
  /// fences need not cover it.
  std::atomic<bool> is_copied_elsewhere_{gpus_ > 1};
  std::atomic<bool> has_moved_beside_work_{false};
  std::atomic<std::uint64_t> resets_at_work_{0};

  Mutex<Rank::traffic> mutex_;  ///< Guards what follows.
  Condition has_landed_;
  PagesInUse pages_;
  Progress progress_;
  unsigned calls_awaiting_pages_ = 0;   ///< No more pages take off until these have gone on.
  LaunchNumber link_shared_until_ = 0;  ///< Launches up to this one may have run beside the mover.
  Clock::time_point no_moves_until_;
  Clock::duration last_rest_{};  ///< Zero once a batch has gone through.
  /// A wait that was given up, and the fence that had not finished.
  struct Stuck {
    Epoch epoch = Epoch::none;
    Clock::time_point since;
    Clock::time_point last_seen;
  };
  std::optional<Stuck> stuck_;
  Clock::duration patience_ = kLeastPatience;
};

}  // namespace moorage::paging
