#pragma once

#include "memory/pool/pool.hpp"
#include "records/pool_figures.hpp"
#include "runtime/reports/tracker.hpp"

namespace moorage::runtime {

/// The pools to publish, and what only their process knows of them. Any thread may call these.
struct Subjects {
  std::vector<pool::Pool*> (*pools)();
  status::PoolFigures (*figures_of)(pool::Pool&);
  const lines::Tracker* (*tracker_of)(const pool::Observer*);
  std::string (*message_of)(const std::exception&);
  bool (*is_running)();  ///< False once the driver may be gone.
};

/// From now until this process ends, a thread publishes the figures of these pools for
/// `moorage top`, and adds them to the run's timeline if there is one. Later calls cost one load.
/// A failure to publish never fails the program.
void publish_pools(const Subjects& subjects) noexcept;
/// Returns once `moorage top` would show the present figures. Call it with no lock of a pool's.
void publish_now() noexcept;

// What must reach the timeline even if the process is killed before the thread's next sample.
// Both do nothing without a timeline.
void record_start(pool::Pool& pool, pool::Meter& meter) noexcept;
void record_shortage(pool::Pool& pool, const pool::Shortage& shortage) noexcept;

}  // namespace moorage::runtime
