#pragma once

#include "plan/plan.hpp"

namespace moorage {

/// Gives each worker of `plan`, whose devices are chosen, its CPUs, memory nodes and thread count.
void bind_workers(Plan& plan, const Inventory& inventory, const Constraints& constraints,
                  const Request& request);

}  // namespace moorage
