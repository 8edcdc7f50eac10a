#pragma once

#include <string>

#include "driver/table/nvml.hpp"
#include "front/view/workers.hpp"
#include "job/machine/inventory.hpp"

namespace moorage::doctor {

/// Calls one of NVML's functions on a device; false if there is no answer.
template <typename Function, typename... Arguments>
bool ask_device(const std::string& uuid, Function function, Arguments... arguments) {
  nvmlDevice_t device = nullptr;
  return nvml().nvmlDeviceGetHandleByUUID(uuid.c_str(), &device) == NVML_SUCCESS &&
         function(device, arguments...) == NVML_SUCCESS;
}

/// What the driver says of a device now, with every process that it lists.
[[nodiscard]] view::LiveGpu look_at(const Device& device, bool simulated);
/// What a process has on a device. Nothing if there is no NVML, or it does not list that process.
[[nodiscard]] std::optional<std::uint64_t> bytes_of_process(const std::string& uuid,
                                                            std::uint64_t pid);

}  // namespace moorage::doctor
