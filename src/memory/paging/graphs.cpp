#include "memory/paging/graphs.hpp"

#include <algorithm>

namespace moorage::paging {
namespace {

constexpr std::size_t kMostGraphs = 4096;

}  // namespace

Graphs& graphs() {
  static auto* const instance = new Graphs;
  return *instance;
}

template <typename Handle>
void Graphs::make_room(std::unordered_map<Handle, std::shared_ptr<Graph>>& graphs) {
  if (graphs.size() < kMostGraphs) return;
  graphs.erase(std::ranges::min_element(graphs, {},
                                        [](const auto& entry) { return entry.second->capture; }));
}

void Graphs::add(const gpu::GraphInCapture& capture, const CallArguments& arguments) {
  const std::lock_guard lock{mutex_};
  if (!captured_.contains(capture.graph)) make_room(captured_);
  std::shared_ptr<Graph>& graph = captured_[capture.graph];
  if (!graph || graph->capture != capture.capture)
    graph = std::make_shared<Graph>(Graph{capture.capture, {}});
  for (const auto& [pool, mention] : arguments.mentions)
    ++graph->times[{pool, mention.block.start, mention.block.end}];
  for (const auto& [pool, span] : arguments.spans) ++graph->times[{pool, span.start, span.end}];
}

void Graphs::instantiated(CUgraphExec executable, CUgraph graph) {
  const std::lock_guard lock{mutex_};
  executables_.erase(executable);
  const auto found = captured_.find(graph);
  if (found == captured_.end()) return;
  make_room(executables_);
  executables_[executable] = found->second;
}

std::vector<Touch> Graphs::touches(CUgraphExec executable, const pool::Pool& pool) {
  std::vector<Touch> all;
  const std::lock_guard lock{mutex_};
  const auto found = executables_.find(executable);
  if (found == executables_.end()) return all;
  for (const auto& [named, times] : found->second->times) {
    if (named.pool == &pool) all.push_back({{named.start, named.end}, static_cast<float>(times)});
  }
  return all;
}

}  // namespace moorage::paging
