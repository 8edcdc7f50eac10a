#pragma once

#include <nanobind/nanobind.h>

namespace moorage {

void bind_pool(nanobind::module_& module);
void bind_numpy_memory(nanobind::module_& module);

}  // namespace moorage
