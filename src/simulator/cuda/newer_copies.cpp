// The copies that came after CUDA 13.0. Each is checked, and then queued as plain ones.

#include <span>

#include "simulator/cuda/driver.hpp"

using namespace moorage::simulated;

namespace {

bool is_access_order(CUmemcpySrcAccessOrder order) {
  return order >= CU_MEMCPY_SRC_ACCESS_ORDER_STREAM && order <= CU_MEMCPY_SRC_ACCESS_ORDER_ANY;
}

CUdeviceptr row_of(const CUmemcpy3DOperand& end, const CUextent3D& extent, size_t layer,
                   size_t row) {
  const auto& place = end.op.ptr;
  const size_t pitch = place.rowLength != 0 ? place.rowLength : extent.width;
  const size_t rows = place.layerHeight != 0 ? place.layerHeight : extent.height;
  return place.ptr + (layer * rows + row) * pitch;
}

}  // namespace

CUresult cuMemcpyWithAttributesAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes,
                                     CUmemcpyAttributes* attributes, CUstream stream) {
  const CUresult result =
      entry(__func__, [&](Driver&) { require(is_access_order(out(attributes).srcAccessOrder)); });
  return result == CUDA_SUCCESS ? cuMemcpyAsync(target, source, bytes, stream) : result;
}

CUresult cuMemcpy3DWithAttributesAsync(CUDA_MEMCPY3D_BATCH_OP* copy, unsigned long long flags,
                                       CUstream stream) {
  CUresult result = entry(__func__, [&](Driver&) {
    require(flags == 0 && is_access_order(out(copy).srcAccessOrder));
    for (const CUmemcpy3DOperand& end : {copy->src, copy->dst}) {
      require(end.type == CU_MEMCPY_OPERAND_TYPE_POINTER);  // There are no arrays here.
      require(end.op.ptr.rowLength == 0 || end.op.ptr.rowLength >= copy->extent.width);
      require(end.op.ptr.layerHeight == 0 || end.op.ptr.layerHeight >= copy->extent.height);
    }
  });
  if (result != CUDA_SUCCESS) return result;
  const CUextent3D& extent = copy->extent;
  // From the last row, so that a copy that is too long writes nothing.
  for (size_t count = extent.depth * extent.height; count-- > 0 && result == CUDA_SUCCESS;) {
    const size_t layer = count / extent.height;
    const size_t row = count % extent.height;
    result = cuMemcpyAsync(row_of(copy->dst, extent, layer, row),
                           row_of(copy->src, extent, layer, row), extent.width, stream);
  }
  return result;
}

CUresult simulated_fabric_copy(size_t count, const moorage::FabricCopy* batch,
                               unsigned long long flags, CUstream stream) {
  using moorage::FabricCopy;
  CUresult result = entry("cuFabricCpyBatchAsync", [&](Driver&) {
    require(batch != nullptr && flags == 0 && stream != nullptr && stream != CU_STREAM_LEGACY);
    for (const FabricCopy& one : std::span{batch, count}) {
      // There are no endpoints here.
      require(one.flags == 0 && one.source.place == FabricCopy::Place::pointer &&
              one.target.place == FabricCopy::Place::pointer);
    }
  });
  for (size_t index = 0; index < count && result == CUDA_SUCCESS; ++index) {
    const FabricCopy& one = batch[index];
    result = cuMemcpyAsync(one.target.address, one.source.address, one.bytes, stream);
  }
  return result;
}
