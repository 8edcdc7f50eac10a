#pragma once

#include <vector>

#include "driver/link/guard_link.hpp"

namespace moorage::runtime {

/// If the guard is loaded, has it report contexts and captures.
/// Call it before CUDA is started for us, with `hold_off_forks`. Later calls do nothing.
void connect_to_guard();
/// Has the shared pools follow the program's peer access, past and future. Call it with no lock.
void follow_peers();

/// Device memory that native libraries hold outside the pool; none without the guard.
[[nodiscard]] std::vector<OutsideUse> outside_use(int device);

}  // namespace moorage::runtime
