// An executable graph's copy node can be changed wherever its operands' pages were and are.

#include "driver/graphs.hpp"
#include "memory/paging/job.hpp"

namespace moorage::testing {
namespace {

/// The parameter says whether the whole graph is updated, or its node edited.
class GraphChange : public ::testing::TestWithParam<bool> {
 protected:
  static constexpr std::uint64_t kBytes = 4_MiB;

  void SetUp() override { ASSERT_OK(cuCtxGetCurrent(&context)); }
  void TearDown() override { EXPECT_EQ(moorage_sim_violations(), 0U); }

  CUdeviceptr block() { return job.array(kBytes).cells.address; }

  void expect_change(OneNodeGraph& graph, CUdeviceptr target, CUdeviceptr source) {
    const CUDA_MEMCPY3D copy = flat_copy(target, source, kBytes - Job::kStride);
    ASSERT_OK(GetParam() ? graph.update(copy) : graph.edit(copy));
    write_cell(source, ++value);
    graph.run();
    EXPECT_EQ(read_cell(target), value);
  }

  Job job{"device"};
  CUcontext context = nullptr;
  std::uint64_t value = 0;
};

TEST_P(GraphChange, WakesASleeperSoThatItsNodesStayOnTheGpu) {
  const std::array blocks{block(), block(), block()};
  ASSERT_DONE(moorage_pool_sleep(job.pool));
  OneNodeGraph graph{context, flat_copy(blocks[0], blocks[1], 8)};
  EXPECT_GE(moorage_sim_device_bytes(0), 3 * kBytes);
  ASSERT_DONE(moorage_pool_sleep(job.pool));
  expect_change(graph, blocks[2], blocks[1]);
  EXPECT_EQ(
      moorage_sim_calls("cuGraphExecUpdate") + moorage_sim_calls("cuGraphExecMemcpyNodeSetParams"),
      1U);
}

TEST_P(GraphChange, WorksWhereverThePagesWereAndAre) {
  std::vector<CUdeviceptr> blocks(6);
  std::ranges::generate(blocks, [this] { return block(); });
  // The limit keeps none, some or all of the blocks on the GPU.
  const auto keep = [this](std::uint64_t bytes) {
    ASSERT_DONE(moorage_pool_sleep(job.pool));
    ASSERT_DONE(moorage_pool_set_limit(job.pool, bytes));
    ASSERT_DONE(moorage_pool_wake(job.pool));
  };
  for (const std::uint64_t made : {1_MiB, 3 * kBytes + 2_MiB, Job::kLimit}) {
    for (const std::size_t first : {0, 2}) {
      keep(made);
      OneNodeGraph graph{context, flat_copy(blocks[first], blocks[5 - first], kBytes)};
      for (const std::uint64_t changed : {1_MiB, 3 * kBytes, Job::kLimit}) {
        keep(changed);
        expect_change(graph, blocks[1], blocks[4]);
        expect_change(graph, blocks[5], blocks[2]);
      }
    }
  }
}

TEST_P(GraphChange, LeavesARefusalOfTheDriversOwn) {
  const CUdeviceptr source = block();
  OneNodeGraph graph{context, flat_copy(block(), source, 8)};
  write_cell(source, 5);
  ASSERT_DONE(moorage_pool_sleep(job.pool));
  void* on_host = nullptr;
  ASSERT_OK(cuMemAllocHost(&on_host, 8));
  const CUDA_MEMCPY3D copy = flat_copy(address_of(on_host), source, 8);
  EXPECT_EQ(GetParam() ? graph.update(copy) : graph.edit(copy),
            GetParam() ? CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE : CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(read_cell(source), 5U);
}

INSTANTIATE_TEST_SUITE_P(Paging, GraphChange, ::testing::Bool(),
                         [](const auto& way) { return way.param ? "update" : "edit"; });

}  // namespace
}  // namespace moorage::testing
