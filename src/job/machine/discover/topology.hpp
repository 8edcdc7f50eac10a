#pragma once

#include <memory>
#include <string>

#include "job/machine/inventory.hpp"

struct hwloc_topology;

namespace moorage {

/// The host as hwloc sees it, including the parts that this job may not use.
class Topology {
 public:
  /// Walking the PCI tree is slow, so it is done only `with_devices`. `xml` names a recorded
  /// topology to load instead of the host's. Throws `Error`.
  explicit Topology(bool with_devices, const std::string& xml = "");

  /// Sets the CPUs, cores, NUMA nodes and host memory.
  void describe_processors(Inventory& inventory) const;
  /// Adds the network cards, each paired with the GPUs of `inventory` that have none nearer.
  void describe_nics(Inventory& inventory) const;

 private:
  std::unique_ptr<hwloc_topology, void (*)(hwloc_topology*)> handle_;
};

}  // namespace moorage
