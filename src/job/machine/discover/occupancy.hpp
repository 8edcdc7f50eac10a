#pragma once

#include <sys/types.h>

#include "job/machine/survey.hpp"

namespace moorage {

/// What the driver says of a device's use now. Never starts CUDA. What it does not say is absent.
[[nodiscard]] Occupancy find_occupancy(const Device& device, bool simulated);

/// A process that NVML lists, with the bytes that it gives. The names are empty if the process
/// cannot be seen from here.
[[nodiscard]] Holder holder_of(unsigned pid, std::uint64_t used_bytes);

/// Safe to print; the number if it has no name.
[[nodiscard]] std::string user_name(uid_t user);

}  // namespace moorage
