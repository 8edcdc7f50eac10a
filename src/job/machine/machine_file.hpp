#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "job/machine/inventory.hpp"

namespace moorage {

/// Names the simulated machine that a process runs on: a built-in name or an absolute path.
inline constexpr const char* kSimulateVariable = "MOORAGE_SIMULATE";

[[nodiscard]] std::vector<std::string> built_in_machines();
[[nodiscard]] bool is_built_in_machine(std::string_view name);

/// A built-in machine or a machine file. Throws `RequestError`.
[[nodiscard]] Inventory load_machine(std::string_view name_or_path);
/// The machine that MOORAGE_SIMULATE names, if it is set. Throws `RequestError`.
[[nodiscard]] std::optional<Inventory> simulated_machine();

/// Throws `RequestError`, naming the field at fault.
[[nodiscard]] Inventory machine_from_json(std::string_view text);
[[nodiscard]] std::string to_json(const Inventory& inventory);

}  // namespace moorage
