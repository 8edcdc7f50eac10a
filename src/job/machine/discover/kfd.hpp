#pragma once

#include <vector>

#include "base/system_files.hpp"
#include "job/machine/inventory.hpp"

namespace moorage {

/// The AMD GPUs and partitions that this process may open, numbered by address as amd-smi does.
[[nodiscard]] std::vector<Gpu> find_amd_gpus(const SystemFiles& files);

}  // namespace moorage
