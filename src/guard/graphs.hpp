#pragma once

#include "guard/behaviours.hpp"
#include "guard/work_feed.hpp"

// Executable graphs. The pool reads what one uses from the graph that it was made from. A program
// may then change its nodes one by one, and from then on it may use any memory.

namespace moorage::guard {

void set_edited(CUgraphExec executable, bool is_edited) noexcept;
[[nodiscard]] bool was_edited(CUgraphExec executable) noexcept;

template <typename... Rest>
CUresult instantiate(Real<CUgraphExec*, CUgraph, Rest...> real, CUgraphExec* executable,
                     CUgraph graph, Rest... rest) {
  const CUresult result = needs_memory(real, executable, graph, rest...);
  if (result == CUDA_SUCCESS) feed_instantiated(*executable, graph);
  return result;
}

template <typename... Rest>
CUresult update_graph(Real<CUgraphExec, CUgraph, Rest...> real, CUgraphExec executable,
                      CUgraph graph, Rest... rest) {
  const CUresult result = pass_on(real, executable, graph, rest...);
  if (result != CUDA_SUCCESS) return result;
  feed_instantiated(executable, graph);
  set_edited(executable, false);
  return result;
}

template <typename... Rest>
CUresult edit_graph(Real<CUgraphExec, CUgraphNode, Rest...> real, CUgraphExec executable,
                    CUgraphNode node, Rest... rest) {
  const CUresult result = pass_on(real, executable, node, rest...);
  if (result == CUDA_SUCCESS) set_edited(executable, true);
  return result;
}

inline CUresult destroy_graph(Real<CUgraphExec> real, CUgraphExec executable) {
  set_edited(executable, false);  // First: afterwards the handle may be another graph's.
  return pass_on(real, executable);
}

}  // namespace moorage::guard
