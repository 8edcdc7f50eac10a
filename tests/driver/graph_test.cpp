// What the driver asks of the pages behind a copy node when an executable graph changes.
#include "driver/graphs.hpp"

namespace moorage::testing {
namespace {

class CopyNode : public DriverTest {
 protected:
  static constexpr std::size_t kBytes = 64;

  CUdeviceptr page_on(CUmemLocationType where) { return map(create(page, properties(where))); }
  void put(CUdeviceptr address, CUmemLocationType where) {
    EXPECT_OK(cu.cuMemUnmap(address, page));
    EXPECT_OK(cu.cuMemMap(address, page, 0, create(page, properties(where)), 0));
    EXPECT_OK(allow(address, page));
  }
  static CUDA_MEMCPY3D within(CUdeviceptr address) {
    return flat_copy(address + kBytes, address, kBytes);
  }
};

TEST_F(CopyNode, KeepsItsKindOfPage) {
  OneNodeGraph graph{context, within(page_on(CU_MEM_LOCATION_TYPE_DEVICE))};
  const CUDA_MEMCPY3D on_host = within(page_on(CU_MEM_LOCATION_TYPE_HOST_NUMA));
  EXPECT_EQ(graph.edit(on_host), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(graph.update(on_host), CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE);
  EXPECT_OK(graph.edit(within(page_on(CU_MEM_LOCATION_TYPE_DEVICE))));
}

TEST_F(CopyNode, GetsItsKindWhenItIsMadeAndRunsOnAny) {
  const CUdeviceptr old = page_on(CU_MEM_LOCATION_TYPE_HOST_NUMA);
  OneNodeGraph graph{context, within(old)};
  put(old, CU_MEM_LOCATION_TYPE_DEVICE);
  const CUdeviceptr fresh = page_on(CU_MEM_LOCATION_TYPE_DEVICE);
  EXPECT_EQ(graph.edit(within(fresh)), CUDA_ERROR_INVALID_VALUE);

  put(fresh, CU_MEM_LOCATION_TYPE_HOST_NUMA);
  EXPECT_OK(graph.edit(within(fresh)));
  put(fresh, CU_MEM_LOCATION_TYPE_DEVICE);
  fill(fresh, 7, kBytes);
  graph.run();
  EXPECT_EQ(byte_at(fresh + kBytes), 7);
}

TEST_F(CopyNode, GetsANewKindWhenItIsSetAgain) {
  const CUdeviceptr address = page_on(CU_MEM_LOCATION_TYPE_DEVICE);
  OneNodeGraph graph{context, within(page_on(CU_MEM_LOCATION_TYPE_DEVICE))};
  put(address, CU_MEM_LOCATION_TYPE_HOST_NUMA);
  OneNodeGraph other{context, within(address)};
  put(address, CU_MEM_LOCATION_TYPE_DEVICE);
  EXPECT_EQ(graph.update(other), CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE);
  EXPECT_OK(other.change(within(address)));
  EXPECT_OK(graph.update(other));
}

TEST_F(CopyNode, DoesNotNeedItsOldOperands) {
  const CUdeviceptr old = page_on(CU_MEM_LOCATION_TYPE_DEVICE);
  OneNodeGraph graph{context, within(old)};
  ASSERT_OK(cu.cuMemUnmap(old, page));
  EXPECT_OK(graph.edit(within(page_on(CU_MEM_LOCATION_TYPE_DEVICE))));
}

TEST_F(CopyNode, DiffersFromASetNodeWhichTakesAnyPage) {
  OneNodeGraph graph{context, flat_set(page_on(CU_MEM_LOCATION_TYPE_DEVICE), kBytes)};
  EXPECT_OK(graph.edit(flat_set(page_on(CU_MEM_LOCATION_TYPE_HOST_NUMA), kBytes)));
}

}  // namespace
}  // namespace moorage::testing
