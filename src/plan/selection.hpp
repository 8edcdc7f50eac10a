#pragma once

#include <string>
#include <vector>

#include "machine/survey.hpp"
#include "machine/visibility.hpp"

namespace moorage {

/// The devices that a job may use: those that `environment` leaves visible, of one vendor. They
/// are in the order of the visibility variable, or by index if there is none.
[[nodiscard]] Visibility usable_devices(const Inventory& inventory, const Environment& environment);

/// The devices that `entries` name, in their order, or all usable ones if there are no entries.
/// Never empty: throws `RequestError` with the reason.
[[nodiscard]] Visibility select_devices(const Inventory& inventory, const Environment& environment,
                                        const std::vector<std::string>& entries);

/// The variables that make a child see exactly `devices`, in that order.
[[nodiscard]] EnvironmentChanges showing(const std::vector<Device>& devices, const Survey& survey);

}  // namespace moorage
