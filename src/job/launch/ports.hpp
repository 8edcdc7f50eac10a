#pragma once

#include "base/descriptor.hpp"

// The port where rank 0 will listen. The launcher itself never does. While `claim` is open, other
// launchers keep off the port, since rank 0 may take many seconds to get there.

namespace moorage {

/// Whether rank 0 could listen on `port` now.
[[nodiscard]] bool reserve_port(unsigned port, Descriptor& claim);
/// `wanted` if it is free and unclaimed, else a port that is. With 0, any.
[[nodiscard]] unsigned free_port(unsigned wanted, Descriptor& claim);

}  // namespace moorage
