#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/environment.hpp"
#include "job/machine/inventory.hpp"

namespace moorage {

struct StartedDevice {
  std::string uuid;  ///< Its digits and dashes alone: CUDA does not say "GPU-" or "MIG-".
  bool has_context = false;
};

/// CUDA's devices by ordinal if CUDA has started in this process. Never starts or loads it.
[[nodiscard]] std::optional<std::vector<StartedDevice>> started_cuda_devices();

/// For when NVML fails: adds the GPUs that CUDA shows to a throwaway process, by address. Returns
/// whether there are any.
[[nodiscard]] bool find_gpus_through_cuda(Inventory& inventory, Environment environment);

/// Sets `cuda_index` on the NVIDIA GPUs. Only CUDA knows which of unlike GPUs it ranks fastest, so
/// a throwaway process asks it. Returns false if that gives no answer.
[[nodiscard]] bool learn_cuda_order(Inventory& inventory, Environment environment);

}  // namespace moorage
