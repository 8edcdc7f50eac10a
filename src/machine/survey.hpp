#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/environment.hpp"
#include "machine/inventory.hpp"

namespace moorage {

/// What Slurm, a container or the caller's own environment leaves to one job.
struct Constraints {
  IdSet cpus;
  IdSet memory_nodes;
  std::optional<std::uint64_t> memory_limit_bytes;  ///< The cgroup's limit on host memory.
  std::optional<double> cpu_quota;                  ///< The cgroup's CPU time, in CPUs.
  /// An MPS daemon is listening at its default place, where clients need no variable to find it.
  bool default_mps = false;
  Environment environment;
};

/// Everything that the planner needs to know of a machine.
struct Survey {
  Inventory inventory;
  Constraints constraints;
  std::vector<std::string> warnings;  ///< What could not be found out, where it matters.
  std::string why_no_gpu;             ///< Set if there is none.
};

/// The whole machine, less whatever `environment` hides.
[[nodiscard]] inline Constraints whole_machine(const Inventory& inventory,
                                               Environment environment = {}) {
  Constraints constraints{.cpus = inventory.cpus, .environment = std::move(environment)};
  for (const NumaNode& node : inventory.numa_nodes) constraints.memory_nodes.insert(node.id);
  return constraints;
}

}  // namespace moorage
