#pragma once

#include "memory/pool/pool.hpp"

namespace moorage::runtime {

/// From now until this process ends, a thread publishes the figures of its shared pools for
/// `moorage top`, and adds them to the run's timeline if there is one. Later calls cost one load.
/// A failure to publish never fails the program.
void publish_shared_pools() noexcept;
/// Returns once `moorage top` would show the present figures. Call it with no lock of a pool's.
void publish_now() noexcept;

// What must reach the timeline even if the process is killed before the thread's next sample.
// Both do nothing without a timeline, or for a pool that is not shared.
void record_start(pool::Pool& pool, pool::Meter& meter) noexcept;
void record_shortage(pool::Pool& pool, const pool::Shortage& shortage) noexcept;

}  // namespace moorage::runtime
