#pragma once

namespace moorage::pool {

/// From now until this process ends, a thread publishes the figures of its shared pools for
/// `moorage top`, and adds them to the run's timeline if there is one. Later calls cost one load.
/// A failure to publish never fails the program.
void publish_shared_pools() noexcept;

}  // namespace moorage::pool
