// Graphs, their instances and launches, and the user objects that they keep alive.

#include "simulator/cuda/graphs.hpp"

#include <algorithm>

namespace moorage::simulated {
namespace {

using References = decltype(Graph::references);

void release_references(Driver& state, CUuserObject handle, std::uint64_t count) {
  const auto found = state.user_objects.find(handle);
  require(found != state.user_objects.end() && count > 0 && count <= found->second.references);
  found->second.references -= count;
  if (found->second.references > 0) return;
  state.timeline.call_on_host([object = found->second] { object.destroy(object.pointer); });
  state.user_objects.erase(found);
}

void retain_all(Driver& state, const References& references) {
  for (const auto& [object, count] : references) state.user_objects.at(object).references += count;
}

void release_all(Driver& state, const References& references) {
  for (const auto& [object, count] : references) release_references(state, object, count);
}

/// A graph keeps only addresses, and a GPU would fault on one whose memory has gone.
void require_mapped(Driver& state, const Graph& graph) {
  for (const Step& step : graph.steps) {
    if (step.may_lose_memory) continue;
    if (!std::ranges::all_of(step.touches, [&](Range range) { return state.is_mapped(range); })) {
      state.violate(CUDA_ERROR_ILLEGAL_ADDRESS, "the graph uses memory that is not mapped");
    }
  }
}

}  // namespace

void take_references(Driver& state, Graph& instance, const Graph& graph) {
  retain_all(state, graph.references);
  release_all(state, std::exchange(instance.references, graph.references));
}

void Driver::destroy_graph(CUgraph graph) {
  const auto removed = graphs.extract(graph);
  require(!removed.empty());
  release_all(*this, removed.mapped().references);
}

}  // namespace moorage::simulated

using namespace moorage::simulated;

CUresult cuUserObjectCreate(CUuserObject* handle, void* pointer, CUhostFn destroy,
                            unsigned references, unsigned flags) {
  return entry(__func__, [&](Driver& state) {
    require(destroy != nullptr && references > 0 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    out(handle) = state.new_handle<CUuserObject>();
    state.user_objects[*handle] = {pointer, destroy, references};
  });
}

CUresult cuUserObjectRelease(CUuserObject handle, unsigned count) {
  return entry(__func__, [&](Driver& state) { release_references(state, handle, count); });
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject handle, unsigned count,
                                 unsigned flags) {
  return entry(__func__, [&](Driver& state) {
    require(state.graphs.contains(graph) && state.user_objects.contains(handle) && count > 0 &&
            (flags & ~unsigned{CU_GRAPH_USER_OBJECT_MOVE}) == 0);
    if (flags == 0) state.user_objects[handle].references += count;
    state.graphs[graph].references[handle] += count;
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return entry(__func__, [&](Driver& state) {
    require(std::ranges::count(state.captures, graph, &Capture::graph) == 0,
            CUDA_ERROR_ILLEGAL_STATE);
    state.destroy_graph(graph);
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* instance, CUgraph graph, unsigned long long) {
  return entry(__func__, [&](Driver& state) {
    require(state.graphs.contains(graph));
    require(std::ranges::none_of(state.graphs[graph].steps, &Step::spoils_graph));
    name_nodes(state, state.graphs[graph]);
    out(instance) = state.new_handle<CUgraphExec>();
    retain_all(state, (state.graph_instances[*instance] = state.graphs[graph]).references);
  });
}

CUresult cuGraphLaunch(CUgraphExec instance, CUstream handle) {
  return entry(__func__, [&](Driver& state) {
    const auto stream = state.find_stream(handle);
    require(state.graph_instances.contains(instance));
    require(!stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    const Graph& graph = state.graph_instances[instance];
    require_mapped(state, graph);
    for (const Step& step : graph.steps) state.enqueue(*stream, step);
    retain_all(state, graph.references);
    state.enqueue(*stream,
                  {.action = [&state, kept = graph.references] { release_all(state, kept); }});
  });
}

CUresult cuGraphExecDestroy(CUgraphExec instance) {
  return entry(__func__, [&](Driver& state) {
    const auto removed = state.graph_instances.extract(instance);
    require(!removed.empty());
    release_all(state, removed.mapped().references);
  });
}
