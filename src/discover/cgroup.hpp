#pragma once

#include "discover/system_files.hpp"
#include "machine/survey.hpp"

namespace moorage {

/// Sets the memory limit and the CPU quota to the tightest of this process's cgroups and their
/// ancestors, of version 1 or 2.
void read_cgroup_limits(const SystemFiles& files, Constraints& constraints);

}  // namespace moorage
