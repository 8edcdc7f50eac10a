#pragma once

#include <string>
#include <vector>

#include "base/environment.hpp"
#include "job/machine/inventory.hpp"

namespace moorage {

/// What a process with some environment sees.
struct Visibility {
  std::vector<Device> devices;  ///< By ordinal.
  /// The list named a device twice. CUDA then shows nothing, and `cuInit` reports an invalid
  /// device (101) where an empty list reports no device (100).
  bool invalid = false;
  /// One sentence for each thing that the driver would drop in silence.
  std::vector<std::string> warnings;
};

/// The NVIDIA GPUs under CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER, as the driver reads them.
/// A GPU in MIG mode stands for its slices.
[[nodiscard]] Visibility cuda_visibility(const Inventory& inventory,
                                         const Environment& environment);

/// The AMD GPUs under ROCR_VISIBLE_DEVICES and then HIP_VISIBLE_DEVICES or CUDA_VISIBLE_DEVICES.
[[nodiscard]] Visibility hip_visibility(const Inventory& inventory, const Environment& environment);

/// One vendor's GPUs in the order that its runtime numbers them before any filter.
[[nodiscard]] std::vector<const Gpu*> runtime_order(const Inventory& inventory, Vendor vendor,
                                                    bool by_address);

}  // namespace moorage
