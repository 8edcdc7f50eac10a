#pragma once

#include <cstdint>
#include <optional>

#include "base/environment.hpp"
#include "machine/inventory.hpp"

namespace moorage {

/// What Slurm, a container or the caller's own environment leaves to one job.
struct Constraints {
  IdSet cpus;
  IdSet memory_nodes;
  std::optional<std::uint64_t> memory_limit_bytes;  ///< The cgroup's limit on host memory.
  std::optional<double> cpu_quota;                  ///< The cgroup's CPU time, in CPUs.
  Environment environment;
};

/// The whole machine, less whatever `environment` hides.
[[nodiscard]] inline Constraints whole_machine(const Inventory& inventory,
                                               Environment environment = {}) {
  Constraints constraints{.cpus = inventory.cpus, .environment = std::move(environment)};
  for (const NumaNode& node : inventory.numa_nodes) constraints.memory_nodes.insert(node.id);
  return constraints;
}

}  // namespace moorage
