#pragma once

#include "simulator/cuda/driver.hpp"

namespace moorage::simulated {

/// Gives a handle to each captured step that has none yet.
void name_nodes(Driver& state, Graph& graph);
/// The instance lets its user objects go, and keeps those of `graph`.
void take_references(Driver& state, Graph& instance, const Graph& graph);

}  // namespace moorage::simulated
