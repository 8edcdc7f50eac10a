#pragma once

#include <string>
#include <vector>

#include "job/machine/survey.hpp"
#include "job/machine/visibility.hpp"

namespace moorage {

/// The devices that a job may use: those that `environment` leaves visible, of one vendor. They
/// are in the order of the visibility variable, or by index if there is none.
[[nodiscard]] Visibility usable_devices(const Inventory& inventory, const Environment& environment);

/// The devices that `entries` name, in their order, or all usable ones if there are no entries.
/// Never empty: throws `RequestError` with the reason.
[[nodiscard]] Visibility select_devices(const Survey& survey,
                                        const std::vector<std::string>& entries);
/// Whether the entries are "free" or "free:N", for which the survey must have the occupancy.
[[nodiscard]] bool wants_free_devices(const std::vector<std::string>& entries);

/// "0, 1, 7:2"
[[nodiscard]] std::string labels(const std::vector<Device>& devices);

/// The variables that make a child see exactly `devices`, in that order.
[[nodiscard]] EnvironmentChanges showing(const std::vector<Device>& devices, const Survey& survey);

}  // namespace moorage
