#pragma once

#include <string>
#include <vector>

#include "base/environment.hpp"

namespace moorage {

/// For an installation with no Python package, where the guard serves each library's own allocator.
/// Changes the settings in a command's `environment` that would take a library past the guard, as
/// its adapter would. Returns warnings for the user.
[[nodiscard]] std::vector<std::string> make_up_for_adapters(Environment& environment);

}  // namespace moorage
