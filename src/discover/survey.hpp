#pragma once

#include <optional>
#include <string>
#include <vector>

#include "discover/system_files.hpp"
#include "machine/constraints.hpp"

namespace moorage {

/// Everything that the planner needs to know of a machine.
struct Survey {
  Inventory inventory;
  Constraints constraints;
  std::vector<std::string> warnings;
  std::string why_no_gpu;  ///< Set if there is none.

  /// Throws `RequestError`, with the reason and a pointer to `simulate`, if there is no GPU.
  void require_gpu() const;
};

enum class Detail {
  launch,  ///< Skips what is slow and cannot change where workers go.
  full,    ///< With network cards, and CUDA's own order.
};

/// This host, or the simulated machine that this process runs on; never starts CUDA here.
/// With `machine`, a built-in name or a file, describes that instead and asks no driver.
[[nodiscard]] Survey survey(Detail detail, const std::optional<std::string>& machine = {});

/// Fills in a GPU's NUMA node and CPUs where its driver gave none.
void locate(Gpu& gpu, const Inventory& inventory, const SystemFiles& files);

}  // namespace moorage
