// Graphs that are built and changed node by node. Only copies and sets can be added or changed.

#include <algorithm>
#include <array>

#include "simulator/cuda/graphs.hpp"
#include "simulator/cuda/transfer_steps.hpp"

namespace moorage::simulated {
namespace {

template <typename Handle>
Graph& graph_in(std::map<Handle, Graph>& graphs, Handle handle) {
  const auto found = graphs.find(handle);
  require(found != graphs.end());
  return found->second;
}

Step* find_step(Graph& graph, CUgraphNode node) {
  const auto found = std::ranges::find(graph.steps, node, &Step::node);
  return node != nullptr && found != graph.steps.end() ? &*found : nullptr;
}

Step& source_step(Driver& state, CUgraphNode node) {
  for (auto& [handle, graph] : state.graphs) {
    if (Step* step = find_step(graph, node)) return *step;
  }
  throw Refusal{CUDA_ERROR_INVALID_VALUE};
}

CUgraphNodeType type_of(const Step& step) {
  if (!step.transfer) return step.on_host ? CU_GRAPH_NODE_TYPE_HOST : CU_GRAPH_NODE_TYPE_KERNEL;
  return std::holds_alternative<Copy>(*step.transfer) ? CU_GRAPH_NODE_TYPE_MEMCPY
                                                      : CU_GRAPH_NODE_TYPE_MEMSET;
}

const Copy& copy_in(const Step& step) {
  require(type_of(step) == CU_GRAPH_NODE_TYPE_MEMCPY);
  return std::get<Copy>(*step.transfer);
}

template <typename Parameters>
Step node_step(Driver& state, CUcontext context, const Parameters* parameters) {
  const Context& user = context != nullptr ? state.context(context) : state.current_context();
  Step step;
  if constexpr (std::is_same_v<Parameters, CUDA_MEMCPY3D>) {
    const Copy copy = copy_of(out(parameters));
    require(!copy.is_empty());
    step = step_of(state, user, copy);
  } else {
    step = step_of(state, user, out(parameters));
  }
  step.may_lose_memory = true;
  return step;
}

/// An executable graph's copy between two places on the GPU's addresses keeps the kinds of memory
/// that it was made with.
bool can_become(const Step& old, const Step& fresh) {
  if (type_of(old) != type_of(fresh)) return false;
  if (type_of(old) != CU_GRAPH_NODE_TYPE_MEMCPY) return true;
  const auto kinds = [](const Copy& copy) {
    const std::array ends{copy.target.memory, copy.source.memory};
    if (ends[0] == Memory::host) return std::array{Memory::host, Memory::allocated};
    return ends[1] == Memory::host ? std::array{Memory::allocated, Memory::host} : ends;
  };
  return kinds(copy_in(old)) == kinds(copy_in(fresh));
}

void replace(Step& old, Step fresh) {
  require(type_of(old) == type_of(fresh));
  fresh.node = old.node;
  old = std::move(fresh);
}

/// A node follows all that were added before it, and so all that it can depend on.
template <typename Parameters>
CUresult add_node(std::string_view symbol, CUgraphNode* node, CUgraph graph,
                  const Parameters* parameters, CUcontext context) {
  return entry(symbol, [&](Driver& state) {
    Step step = node_step(state, context, parameters);
    out(node) = step.node = state.new_handle<CUgraphNode>();
    graph_in(state.graphs, graph).steps.push_back(std::move(step));
  });
}

template <typename Parameters>
CUresult set_node(std::string_view symbol, CUgraphNode node, const Parameters* parameters) {
  return entry(symbol, [&](Driver& state) {
    replace(source_step(state, node), node_step(state, nullptr, parameters));
  });
}

template <typename Parameters>
CUresult edit_node(std::string_view symbol, CUgraphExec instance, CUgraphNode node,
                   const Parameters* parameters, CUcontext context) {
  return entry(symbol, [&](Driver& state) {
    Step& old = out(find_step(graph_in(state.graph_instances, instance), node));
    Step fresh = node_step(state, context, parameters);
    require(can_become(old, fresh));
    replace(old, std::move(fresh));
  });
}

CUgraphExecUpdateResultInfo verdict_on_update(const Graph& old, const Graph& fresh) {
  if (old.steps.size() != fresh.steps.size()) {
    return {CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED, nullptr, nullptr};
  }
  for (std::size_t at = 0; at < old.steps.size(); ++at) {
    const Step& step = fresh.steps[at];
    if (can_become(old.steps[at], step)) continue;
    return {type_of(old.steps[at]) == type_of(step) ? CU_GRAPH_EXEC_UPDATE_ERROR_PARAMETERS_CHANGED
                                                    : CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED,
            step.node, nullptr};
  }
  return {CU_GRAPH_EXEC_UPDATE_SUCCESS, nullptr, nullptr};
}

}  // namespace

void name_nodes(Driver& state, Graph& graph) {
  for (Step& step : graph.steps) {
    if (step.node == nullptr) step.node = state.new_handle<CUgraphNode>();
  }
}

}  // namespace moorage::simulated

using namespace moorage::simulated;

CUresult cuGraphCreate(CUgraph* graph, unsigned flags) {
  return entry(__func__, [&](Driver& state) {
    require(flags == 0);
    out(graph) = state.new_handle<CUgraph>();
    state.graphs[*graph] = {};
  });
}

CUresult cuGraphAddMemcpyNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* /*after*/,
                              size_t /*count*/, const CUDA_MEMCPY3D* copy, CUcontext context) {
  return add_node(__func__, node, graph, copy, context);
}

CUresult cuGraphAddMemsetNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* /*after*/,
                              size_t /*count*/, const CUDA_MEMSET_NODE_PARAMS* set,
                              CUcontext context) {
  return add_node(__func__, node, graph, set, context);
}

CUresult cuGraphMemcpyNodeSetParams(CUgraphNode node, const CUDA_MEMCPY3D* copy) {
  return set_node(__func__, node, copy);
}

CUresult cuGraphMemsetNodeSetParams(CUgraphNode node, const CUDA_MEMSET_NODE_PARAMS* set) {
  return set_node(__func__, node, set);
}

CUresult cuGraphExecMemcpyNodeSetParams(CUgraphExec instance, CUgraphNode node,
                                        const CUDA_MEMCPY3D* copy, CUcontext context) {
  return edit_node(__func__, instance, node, copy, context);
}

CUresult cuGraphExecMemsetNodeSetParams(CUgraphExec instance, CUgraphNode node,
                                        const CUDA_MEMSET_NODE_PARAMS* set, CUcontext context) {
  return edit_node(__func__, instance, node, set, context);
}

CUresult cuGraphExecUpdate(CUgraphExec instance, CUgraph graph, CUgraphExecUpdateResultInfo* info) {
  return entry(__func__, [&](Driver& state) {
    Graph& old = graph_in(state.graph_instances, instance);
    Graph& fresh = graph_in(state.graphs, graph);
    name_nodes(state, fresh);
    out(info) = verdict_on_update(old, fresh);
    require(info->result == CU_GRAPH_EXEC_UPDATE_SUCCESS, CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE);
    for (std::size_t at = 0; at < old.steps.size(); ++at) replace(old.steps[at], fresh.steps[at]);
    take_references(state, old, fresh);
  });
}

CUresult cuGraphGetNodes(CUgraph handle, CUgraphNode* nodes, size_t* count) {
  return entry(__func__, [&](Driver& state) {
    Graph& graph = graph_in(state.graphs, handle);
    name_nodes(state, graph);
    for (size_t at = 0; nodes != nullptr && at < out(count); ++at) {
      nodes[at] = at < graph.steps.size() ? graph.steps[at].node : nullptr;
    }
    out(count) = nodes != nullptr ? std::min(out(count), graph.steps.size()) : graph.steps.size();
  });
}

CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType* type) {
  return entry(__func__, [&](Driver& state) { out(type) = type_of(source_step(state, node)); });
}

CUresult cuGraphMemcpyNodeGetParams(CUgraphNode node, CUDA_MEMCPY3D* parameters) {
  return entry(__func__, [&](Driver& state) {
    const Copy& copy = copy_in(source_step(state, node));
    const auto type = [](const CopyEnd& end) {
      return end.side == Side::device ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_UNIFIED;
    };
    const auto rows = [](const CopyEnd& end) {
      return end.pitch != 0 ? end.layer_pitch / end.pitch : 0;
    };
    out(parameters) = {.srcMemoryType = type(copy.source),
                       .srcDevice = copy.source.address,
                       .srcPitch = copy.source.pitch,
                       .srcHeight = rows(copy.source),
                       .dstMemoryType = type(copy.target),
                       .dstDevice = copy.target.address,
                       .dstPitch = copy.target.pitch,
                       .dstHeight = rows(copy.target),
                       .WidthInBytes = copy.width,
                       .Height = copy.height,
                       .Depth = copy.depth};
  });
}

CUresult cuGraphMemsetNodeGetParams(CUgraphNode node, CUDA_MEMSET_NODE_PARAMS* set) {
  return entry(__func__, [&](Driver& state) {
    const Step& step = source_step(state, node);
    require(type_of(step) == CU_GRAPH_NODE_TYPE_MEMSET);
    out(set) = std::get<CUDA_MEMSET_NODE_PARAMS>(*step.transfer);
  });
}

/// No simulated node has a child.
CUresult cuGraphChildGraphNodeGetGraph(CUgraphNode /*node*/, CUgraph* /*child*/) {
  return entry(__func__, [](Driver&) { return CUDA_ERROR_INVALID_VALUE; });
}
