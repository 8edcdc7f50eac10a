#pragma once

#include "plan/plan.hpp"

namespace moorage {

/// Gives each worker of `plan`, whose devices are chosen, its pool. `node_workers` counts all that
/// share this node's host memory, whether or not they are in `plan`.
void budget_pools(Plan& plan, const Inventory& inventory, const Constraints& constraints,
                  const Request& request, unsigned node_workers);

}  // namespace moorage
