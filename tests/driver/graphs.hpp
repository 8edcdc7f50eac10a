#pragma once

#include "driver/fixture.hpp"

namespace moorage::testing {

inline CUDA_MEMCPY3D flat_copy(CUdeviceptr target, CUdeviceptr source, std::size_t bytes) {
  return {.srcMemoryType = CU_MEMORYTYPE_DEVICE,
          .srcDevice = source,
          .dstMemoryType = CU_MEMORYTYPE_DEVICE,
          .dstDevice = target,
          .WidthInBytes = bytes,
          .Height = 1,
          .Depth = 1};
}

inline CUDA_MEMSET_NODE_PARAMS flat_set(CUdeviceptr target, std::size_t bytes) {
  return {.dst = target, .value = 9, .elementSize = 1, .width = bytes, .height = 1};
}

/// A graph of one copy or set, and its executable.
class OneNodeGraph {
 public:
  explicit OneNodeGraph(CUcontext context) : context_{context} {
    EXPECT_OK(DRIVER(cuGraphCreate)(&graph_, 0));
  }
  template <typename Parameters>
  OneNodeGraph(CUcontext context, const Parameters& parameters) : OneNodeGraph{context} {
    EXPECT_OK(add(parameters));
    EXPECT_OK(DRIVER(cuGraphInstantiateWithFlags)(&executable_, graph_, 0));
  }
  OneNodeGraph(const OneNodeGraph&) = delete;
  OneNodeGraph& operator=(const OneNodeGraph&) = delete;
  ~OneNodeGraph() {
    if (executable_ != nullptr) DRIVER(cuGraphExecDestroy)(executable_);
    cuda().cuGraphDestroy(graph_);
  }

  CUresult add(const CUDA_MEMCPY3D& copy) {
    return DRIVER(cuGraphAddMemcpyNode)(&node_, graph_, nullptr, 0, &copy, context_);
  }
  CUresult add(const CUDA_MEMSET_NODE_PARAMS& set) {
    return DRIVER(cuGraphAddMemsetNode)(&node_, graph_, nullptr, 0, &set, context_);
  }
  /// Changes the graph's node, and not the executable's.
  CUresult change(const CUDA_MEMCPY3D& copy) {
    return DRIVER(cuGraphMemcpyNodeSetParams)(node_, &copy);
  }

  // These change the executable.
  CUresult edit(const CUDA_MEMCPY3D& copy) {
    return DRIVER(cuGraphExecMemcpyNodeSetParams)(executable_, node_, &copy, context_);
  }
  CUresult edit(const CUDA_MEMSET_NODE_PARAMS& set) {
    return DRIVER(cuGraphExecMemsetNodeSetParams)(executable_, node_, &set, context_);
  }
  CUresult update(const CUDA_MEMCPY3D& copy) {
    OneNodeGraph other{context_};
    EXPECT_OK(other.add(copy));
    return update(other);
  }
  CUresult update(const OneNodeGraph& other) {
    CUgraphExecUpdateResultInfo failure{};
    return DRIVER(cuGraphExecUpdate)(executable_, other.graph_, &failure);
  }

  void run() {
    EXPECT_OK(DRIVER(cuGraphLaunch)(executable_, nullptr));
    EXPECT_OK(cuda().cuStreamSynchronize(nullptr));
  }

 private:
  CUcontext context_;
  CUgraph graph_ = nullptr;
  CUgraphNode node_ = nullptr;
  CUgraphExec executable_ = nullptr;
};

}  // namespace moorage::testing
