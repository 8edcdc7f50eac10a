#include "guard/graphs.hpp"

#include <set>

#include "base/mutex.hpp"

namespace moorage::guard {
namespace {

constinit Mutex<Rank::leaf> edited_mutex;
/// Made at the first edit and never destroyed, since graphs are destroyed during exit too.
constinit std::atomic<std::set<CUgraphExec>*> edited_graphs{};

/// The driver may have refused `call` only because pages have moved. True if it is now made.
bool retry_change(const GraphChange& change, DriverCall call) {
  const auto passed_on = [&] { return pass_on(call.invoke, call.closure); };
  return ask<&MemoryServer::repeat_graph_change>(server_to_ask(), &change,
                                                 DriverCall::to(passed_on)) == CUDA_SUCCESS;
}

}  // namespace

void set_edited(CUgraphExec executable, bool is_edited) noexcept {
  if (is_broken_by_fork() || (!is_edited && edited_graphs == nullptr)) return;
  const std::scoped_lock lock{edited_mutex};
  try {
    if (edited_graphs == nullptr) edited_graphs = new std::set<CUgraphExec>;
    if (is_edited) {
      edited_graphs.load()->insert(executable);
    } else {
      edited_graphs.load()->erase(executable);
    }
  } catch (const std::bad_alloc&) {
    note_unseen_work();
  }
}

bool was_edited(CUgraphExec executable) noexcept {
  if (is_broken_by_fork() || edited_graphs == nullptr) return false;
  const std::scoped_lock lock{edited_mutex};
  return edited_graphs.load()->contains(executable);
}

void NodeOperands::add(const CUDA_MEMCPY3D* copy) { describe::copy_3d(described_, copy); }

void NodeOperands::add(const CUDA_MEMSET_NODE_PARAMS* fill) {
  if (fill != nullptr) describe::fill_node(described_, *fill);
}

void NodeOperands::add(const CUDA_BATCH_MEM_OP_NODE_PARAMS* batch) {
  if (batch == nullptr) return;
  describe::waits_and_writes(described_, nullptr, batch->count, batch->paramArray, batch->flags);
}

void NodeOperands::add(CUgraphNodeParams* any) {
  if (any == nullptr) return;
  if (any->type == CU_GRAPH_NODE_TYPE_MEMCPY) {
    add(&std::as_const(any->memcpy.copyParams));
  } else if (any->type == CU_GRAPH_NODE_TYPE_MEMSET) {
    const auto& fill = any->memset;
    describe::fill_node(
        described_, {fill.dst, fill.pitch, fill.value, fill.elementSize, fill.width, fill.height});
  } else if (any->type == CU_GRAPH_NODE_TYPE_BATCH_MEM_OP) {
    const auto& batch = any->memOp;
    describe::waits_and_writes(described_, nullptr, batch.count, batch.paramArray, batch.flags);
  } else if (any->type == CU_GRAPH_NODE_TYPE_GRAPH) {
    child_ = any->graph.graph;
  }
}

CUresult NodeOperands::refusal() const {
  if (described_.work.spans.empty()) return kNotServed;
  return ask<&MemoryServer::check_operands>(server_to_ask(), &described_.work);
}

CUresult NodeOperands::edit(CUgraphExec executable, CUgraphNode node, DriverCall call) const {
  if (const CUresult refused = refusal(); refused != kNotServed) return refused;
  CUresult result = call_as_lookup(call);
  const bool is_mismatch =
      result == CUDA_ERROR_INVALID_VALUE || result == CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE;
  if (is_mismatch && (described_.work.is_copy || child_ != nullptr) &&
      retry_change({.ends = described_.work.spans, .graph = child_, .node = node}, call)) {
    result = CUDA_SUCCESS;
  }
  if (result == CUDA_SUCCESS) set_edited(executable, true);
  return result;
}

bool retry_update(CUgraph graph, DriverCall call, const CUgraphNode* culprit,
                  const CUgraphExecUpdateResult* reason) {
  return (reason == nullptr || *reason == CU_GRAPH_EXEC_UPDATE_ERROR_PARAMETERS_CHANGED) &&
         retry_change({.graph = graph, .culprit = culprit}, call);
}

bool retry_update(CUgraph graph, DriverCall call, const CUgraphExecUpdateResultInfo* failure) {
  return failure != nullptr ? retry_update(graph, call, &failure->errorNode, &failure->result)
                            : retry_update(graph, call, nullptr, nullptr);
}

}  // namespace moorage::guard
