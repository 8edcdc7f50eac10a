#pragma once

#include "job/plan/plan.hpp"

namespace moorage {

/// Gives each worker of `plan`, whose devices are chosen, its CPUs, memory nodes and thread count.
/// With `only`, a local rank, warns about that worker alone.
void bind_workers(Plan& plan, const Inventory& inventory, const Constraints& constraints,
                  const Request& request, std::optional<unsigned> only = {});

}  // namespace moorage
