#pragma once

#include "job/plan/plan.hpp"

namespace moorage {

/// The pool for each of one worker's `devices`. `plan` has the devices of the job's other workers,
/// and `node_workers` counts all that share this node's host memory.
[[nodiscard]] PoolPlan budget_pool(const std::vector<Device>& devices, const Plan& plan,
                                   const Survey& survey, const Request& request,
                                   unsigned node_workers);
/// A message, if the limits of `pool` leave it less than its --gpu-size.
[[nodiscard]] std::optional<std::string> shortfall_of(const PoolPlan& pool, const Device& device);

}  // namespace moorage
