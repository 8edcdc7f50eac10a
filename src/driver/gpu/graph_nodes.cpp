#include "driver/gpu/graph_nodes.hpp"

namespace moorage::gpu {
namespace {

std::vector<CUgraphNode> nodes_of(CUgraph graph) {
  std::size_t count = 0;
  if (graph == nullptr || cuda().cuGraphGetNodes(graph, nullptr, &count) != CUDA_SUCCESS) return {};
  std::vector<CUgraphNode> nodes(count);
  if (count == 0 || cuda().cuGraphGetNodes(graph, nodes.data(), &count) != CUDA_SUCCESS) return {};
  return nodes;
}

/// Those of one type among `nodes` and in their child graphs.
std::vector<CUgraphNode> nodes_of_type(CUgraphNodeType wanted, std::vector<CUgraphNode> nodes) {
  std::vector<CUgraphNode> found;
  while (!nodes.empty()) {
    CUgraphNode node = nodes.back();
    nodes.pop_back();
    CUgraphNodeType type = CU_GRAPH_NODE_TYPE_EMPTY;
    cuda().cuGraphNodeGetType(node, &type);
    if (type == wanted) found.push_back(node);
    if (type != CU_GRAPH_NODE_TYPE_GRAPH) continue;
    CUgraph child = nullptr;
    cuda().cuGraphChildGraphNodeGetGraph(node, &child);
    for (CUgraphNode inner : nodes_of(child)) nodes.push_back(inner);
  }
  return found;
}

std::vector<CopyNode> copy_nodes_among(std::vector<CUgraphNode> nodes) {
  std::vector<CopyNode> found;
  for (CUgraphNode handle : nodes_of_type(CU_GRAPH_NODE_TYPE_MEMCPY, std::move(nodes))) {
    CopyNode node{.handle = handle};
    if (cuda().cuGraphMemcpyNodeGetParams(handle, &node.copy) == CUDA_SUCCESS)
      found.push_back(node);
  }
  return found;
}

/// One end's members of `CUDA_MEMCPY3D`.
struct Layout {
  CUmemorytype type;
  const void* host;
  CUdeviceptr device;
  std::uint64_t pitch;
  std::uint64_t rows;
};

CopyNode::End end_of(const CUDA_MEMCPY3D& copy, Layout end, std::uint64_t x, std::uint64_t y,
                     std::uint64_t z) {
  if (end.type == CU_MEMORYTYPE_ARRAY) return {};
  const std::uint64_t pitch = end.pitch != 0 ? end.pitch : copy.WidthInBytes;
  const std::uint64_t rows = end.rows != 0 ? end.rows : copy.Height;
  const std::uint64_t base =
      end.type == CU_MEMORYTYPE_HOST ? reinterpret_cast<std::uintptr_t>(end.host) : end.device;
  return {base + (z * rows + y) * pitch + x,
          ((copy.Depth - 1) * rows + copy.Height - 1) * pitch + copy.WidthInBytes};
}

}  // namespace

CopyNode::End CopyNode::target() const {
  return end_of(copy,
                {copy.dstMemoryType, copy.dstHost, copy.dstDevice, copy.dstPitch, copy.dstHeight},
                copy.dstXInBytes, copy.dstY, copy.dstZ);
}

CopyNode::End CopyNode::source() const {
  return end_of(copy,
                {copy.srcMemoryType, copy.srcHost, copy.srcDevice, copy.srcPitch, copy.srcHeight},
                copy.srcXInBytes, copy.srcY, copy.srcZ);
}

bool CopyNode::renew() const {
  return cuda().cuGraphMemcpyNodeSetParams(handle, &copy) == CUDA_SUCCESS;
}

std::vector<CopyNode> copy_nodes_in(CUgraph graph) { return copy_nodes_among(nodes_of(graph)); }

std::vector<CopyNode> copy_nodes_in(CUgraphNode node) { return copy_nodes_among({node}); }

std::vector<CUDA_MEMSET_NODE_PARAMS> sets_in(CUgraph graph) {
  std::vector<CUDA_MEMSET_NODE_PARAMS> sets;
  for (CUgraphNode node : nodes_of_type(CU_GRAPH_NODE_TYPE_MEMSET, nodes_of(graph))) {
    CUDA_MEMSET_NODE_PARAMS set{};
    if (cuda().cuGraphMemsetNodeGetParams(node, &set) == CUDA_SUCCESS) sets.push_back(set);
  }
  return sets;
}

}  // namespace moorage::gpu
