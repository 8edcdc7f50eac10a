#pragma once

#include "base/system_files.hpp"
#include "job/machine/inventory.hpp"

namespace moorage {

/// The kfd tree and the PCI locality files that the kernel of `machine` would show.
[[nodiscard]] SystemFiles simulated_files(const Inventory& machine);

}  // namespace moorage
