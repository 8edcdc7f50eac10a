#pragma once

#include <string>
#include <vector>

#include "base/environment.hpp"

namespace moorage {

/// The name that the option behind a variable has, if there is one: "pool-limit" for
/// MOORAGE_POOL_LIMIT.
[[nodiscard]] std::string option_behind(std::string_view variable);

/// A warning for each of the pool's and the guard's variables that the user has set, and that
/// `worker`, a worker's changes, replaces or removes.
[[nodiscard]] std::vector<std::string> discarded_variables(const Environment& inherited,
                                                           const EnvironmentChanges& worker);

}  // namespace moorage
