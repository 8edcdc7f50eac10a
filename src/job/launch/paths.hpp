#pragma once

#include "base/environment.hpp"

namespace moorage {

/// `environment` with each relative path in a variable of moorage's made absolute, those inside
/// MOORAGE_OPTIONS too. A program may change folder before it or its children read them.
[[nodiscard]] Environment with_absolute_paths(Environment environment);

}  // namespace moorage
