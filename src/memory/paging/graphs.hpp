#pragma once

#include <map>
#include <unordered_map>

#include "base/mutex.hpp"
#include "driver/gpu/arguments.hpp"
#include "memory/paging/call_arguments.hpp"

namespace moorage::paging {

/// What the work that was captured into each graph named. It only guides the policy: no page moves
/// beside a graph, whatever this knows. Thread-safe.
class Graphs {
 public:
  void add(const gpu::GraphInCapture& capture, const CallArguments& arguments);
  void instantiated(CUgraphExec executable, CUgraph graph);
  [[nodiscard]] std::vector<Touch> touches(CUgraphExec executable, const pool::Pool& pool);

 private:
  struct Named {
    const pool::Pool* pool;
    std::uint64_t start;
    std::uint64_t end;

    friend auto operator<=>(const Named&, const Named&) = default;
  };
  struct Graph {
    std::uint64_t capture = 0;
    std::map<Named, unsigned> times;
  };

  /// Nobody tells us when a graph is destroyed, so the oldest are forgotten.
  template <typename Handle>
  static void make_room(std::unordered_map<Handle, std::shared_ptr<Graph>>& graphs);

  Mutex<Rank::leaf> mutex_;
  std::unordered_map<CUgraph, std::shared_ptr<Graph>> captured_;
  std::unordered_map<CUgraphExec, std::shared_ptr<Graph>> executables_;
};

/// Never destroyed.
[[nodiscard]] Graphs& graphs();

}  // namespace moorage::paging
