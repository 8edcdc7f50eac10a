#pragma once

#include <cstdint>
#include <vector>

#include "driver/table/cuda.hpp"

// Reading a graph's copy and set nodes. Whatever the driver refuses to tell is left out.
namespace moorage::gpu {

struct CopyNode {
  CUgraphNode handle = nullptr;
  // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): the driver fills it in.
  CUDA_MEMCPY3D copy{};

  /// From the first byte to the last. It is empty for an array.
  struct End {
    std::uint64_t address = 0;
    std::uint64_t bytes = 0;
  };
  [[nodiscard]] End target() const;
  [[nodiscard]] End source() const;

  /// Has the driver look its operands up again. False if it refuses.
  [[nodiscard]] bool renew() const;
};

// These three include the nodes of child graphs.
[[nodiscard]] std::vector<CopyNode> copy_nodes_in(CUgraph graph);
[[nodiscard]] std::vector<CopyNode> copy_nodes_in(CUgraphNode node);
[[nodiscard]] std::vector<CUDA_MEMSET_NODE_PARAMS> sets_in(CUgraph graph);

}  // namespace moorage::gpu
