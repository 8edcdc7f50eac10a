#pragma once

#include <nanobind/nanobind.h>

namespace moorage {

/// What the modules for Dask, Spark and Ray need beyond placement and the pool.
void bind_engines(nanobind::module_& module);

}  // namespace moorage
