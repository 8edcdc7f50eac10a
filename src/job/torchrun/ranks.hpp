#pragma once

#include "job/plan/plan.hpp"
#include "job/torchrun/settings.hpp"

// Where torchrun's workers go. Pure, like the planner that it builds on.

namespace moorage::torchrun {

/// The devices that every worker will see, by ordinal. There may be none.
[[nodiscard]] std::vector<Device> job_devices(const Survey& survey, const Request& request);

/// What --nproc-per-node comes to.
[[nodiscard]] unsigned count_workers(const Settings& settings, const Survey& survey);

/// Places `count` workers, but sets none of their ranks' variables. A script chooses its GPU
/// itself, so a worker owns devices only where each has its own; else its `devices` are empty.
[[nodiscard]] Plan place_ranks(const Survey& survey, const Settings& settings, unsigned count);

/// What torchrun tells `worker`, one of `count` on this node, but for the attempt and its files.
[[nodiscard]] EnvironmentChanges rank_variables(const Settings& settings, const Worker& worker,
                                                unsigned count, const Environment& inherited);

}  // namespace moorage::torchrun
