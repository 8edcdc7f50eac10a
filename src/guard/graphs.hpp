#pragma once

#include "guard/behaviours.hpp"
#include "guard/work_feed.hpp"

// Executable graphs. The pool reads what one uses from the graph that it was made from. A program
// may then change its nodes one by one, and from then on it may use any memory.

namespace moorage::guard {

void set_edited(CUgraphExec executable, bool is_edited) noexcept;
[[nodiscard]] bool was_edited(CUgraphExec executable) noexcept;

/// For calls in which the driver may look a node's addresses up. A page that is moving has none, so
/// the pool is told of a capture, during which no page moves.
template <typename... Arguments>
CUresult with_pages_still(Real<Arguments...> real, Arguments... arguments) {
  if (work_watch.load() != Watch::all || is_pool_thread || is_in_server)
    return pass_on(real, arguments...);
  static constinit thread_local char no_stream = 0;
  auto* const key = reinterpret_cast<CUstream>(&no_stream);
  feed_capture_begins(key);
  const CUresult result = pass_on(real, arguments...);
  feed_capture_ended(key);
  return result;
}

template <typename... Rest>
inline constexpr auto& add_node =
    with_pages_still<CUgraphNode*, CUgraph, const CUgraphNode*, Rest...>;

/// The same for a call that takes memory too. Pages have to move to make room for it.
template <typename... Arguments>
CUresult load_graph(Real<Arguments...> real, Arguments... arguments) {
  const CUresult result = with_pages_still(real, arguments...);
  return result == CUDA_SUCCESS ? result : try_again(result, -1, 0, real, arguments...);
}

template <typename... Rest>
CUresult instantiate(Real<CUgraphExec*, CUgraph, Rest...> real, CUgraphExec* executable,
                     CUgraph graph, Rest... rest) {
  const CUresult result = load_graph(real, executable, graph, rest...);
  if (result == CUDA_SUCCESS) feed_instantiated(*executable, graph);
  return result;
}

template <typename... Rest>
CUresult update_graph(Real<CUgraphExec, CUgraph, Rest...> real, CUgraphExec executable,
                      CUgraph graph, Rest... rest) {
  const CUresult result = with_pages_still(real, executable, graph, rest...);
  if (result != CUDA_SUCCESS) return result;
  feed_instantiated(executable, graph);
  set_edited(executable, false);
  return result;
}

template <typename... Rest>
CUresult edit_graph(Real<CUgraphExec, CUgraphNode, Rest...> real, CUgraphExec executable,
                    CUgraphNode node, Rest... rest) {
  const CUresult result = with_pages_still(real, executable, node, rest...);
  if (result == CUDA_SUCCESS) set_edited(executable, true);
  return result;
}

inline CUresult destroy_graph(Real<CUgraphExec> real, CUgraphExec executable) {
  set_edited(executable, false);  // First: afterwards the handle may be another graph's.
  return pass_on(real, executable);
}

}  // namespace moorage::guard
