#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/environment.hpp"
#include "job/machine/inventory.hpp"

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

/// A process that has a context on a device, or a moorage job that has been given the device.
struct Holder {
  std::optional<std::uint64_t> pid;
  std::string user;     ///< Empty, like `program`, if the process is hidden from this one.
  std::string program;  ///< Safe to print.
  std::optional<std::uint64_t> used_bytes;
  bool is_launcher = false;

  /// Such as "python (pid 4711, ana, 9.5 GiB)".
  [[nodiscard]] std::string str() const;
};

/// Who is using a device now.
struct Occupancy {
  std::optional<std::uint64_t> used_bytes;
  std::vector<Holder> holders;

  /// Whether nobody holds `device`, and no more of it is used than a driver or a desktop takes.
  [[nodiscard]] bool is_free(const Device& device) const;
  /// Its holders, or else its used memory, for a message.
  [[nodiscard]] std::string str() const;
};

/// Everything that the planner needs to know of a machine.
struct Survey {
  Inventory inventory;
  Constraints constraints;
  std::vector<std::string> warnings;  ///< What could not be found out, where it matters.
  std::string why_no_gpu;             ///< Set if there is none.
  /// Of the devices that have been asked about, which takes time and is seldom needed.
  std::map<std::string, Occupancy> occupancy_by_label;

  [[nodiscard]] Occupancy occupancy_of(const Device& device) const;
};

/// The whole machine, less whatever `environment` hides.
[[nodiscard]] inline Constraints whole_machine(const Inventory& inventory,
                                               Environment environment = {}) {
  Constraints constraints{.cpus = inventory.cpus, .environment = std::move(environment)};
  for (const NumaNode& node : inventory.numa_nodes) constraints.memory_nodes.insert(node.id);
  return constraints;
}

}  // namespace moorage
