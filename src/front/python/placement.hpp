#pragma once

#include <nanobind/nanobind.h>

namespace moorage {

/// Adds what python/moorage/_placement.py calls.
void bind_placement(nanobind::module_& module);

}  // namespace moorage
