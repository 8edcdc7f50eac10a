#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <optional>

#include "driver/gpu/fences.hpp"
#include "driver/gpu/stream.hpp"
#include "memory/paging/kernel_costs.hpp"

namespace moorage::paging {

/// Counts marked launches, from one.
using LaunchNumber = std::uint64_t;

/// An event after one launch, and for a timed one before it too. The launching thread records them,
/// with no lock held, in the primary context. None of its calls throws.
class Marker {
 public:
  Marker(std::uint64_t step, std::optional<Sample> sample)
      : step_{step}, epoch_{gpu::Fences::end_epoch()}, sample_{sample} {}

  void before_launch(const std::shared_ptr<gpu::Context>& context, gpu::Stream stream);
  void after_launch(bool was_queued);

 private:
  friend class Progress;
  enum class State : std::uint8_t { open, recorded, needless, failed };
  /// Leaves it empty if the driver fails.
  void record(std::optional<gpu::Event>& event, gpu::Event::Clock clock);

  std::shared_ptr<gpu::Context> context_;
  gpu::Stream stream_ = nullptr;
  std::uint64_t step_;
  Epoch epoch_;  ///< All its work has an earlier number.
  std::optional<Sample> sample_;
  std::optional<gpu::Event> start_;
  std::optional<gpu::Event> end_;
  std::chrono::steady_clock::time_point began_;
  std::chrono::duration<double> queueing_{};
  std::atomic<State> state_{State::open};  ///< Once it is not open, the rest is the reader's.
};

/// How far the GPU has come through the marked launches. `Traffic` guards it.
class Progress {
 public:
  /// Hears of each timed launch once: with its time, or with nothing if that is not to be had.
  using Timed = std::function<void(Kind, const Sample*, LaunchNumber)>;
  explicit Progress(Timed timed) : timed_{std::move(timed)} {}

  /// Null if too many are unfinished, and then it has lost track.
  [[nodiscard]] std::shared_ptr<Marker> open(std::uint64_t step, std::optional<Sample> sample);
  /// Asks the driver which have finished. Needs a `Relaxed`.
  void poll();

  [[nodiscard]] LaunchNumber newest() const { return finished_ + unfinished_.size(); }
  /// This one and all before it have.
  [[nodiscard]] LaunchNumber finished() const { return finished_; }
  /// While it has not lost track: the newest epoch whose work has finished.
  [[nodiscard]] Epoch finished_epoch() const { return finished_epoch_; }
  [[nodiscard]] bool is_idle() const { return unfinished_.empty(); }
  /// The steps from the oldest unfinished one up to `now`.
  [[nodiscard]] std::uint64_t lag(std::uint64_t now) const {
    return is_idle() ? 0 : now - unfinished_.front()->step_ + 1;
  }

  /// Whether work may be queued that no marker covers. A drain ends that.
  bool has_lost_track = true;

 private:
  Timed timed_;
  std::deque<std::shared_ptr<Marker>> unfinished_;
  LaunchNumber finished_ = 0;
  Epoch finished_epoch_ = Epoch::none;
};

}  // namespace moorage::paging
