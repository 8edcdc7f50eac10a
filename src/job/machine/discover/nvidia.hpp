#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "job/machine/inventory.hpp"

namespace moorage {

/// Adds what NVML shows to `inventory`, whose CPUs are known. Any answer but a GPU's UUID may be
/// missing. Throws `Error` if NVML cannot be used at all.
void find_nvidia_gpus(Inventory& inventory);

/// Nothing if the driver does not say. Does not start CUDA.
[[nodiscard]] std::optional<std::uint64_t> free_device_memory(const std::string& uuid);

}  // namespace moorage
