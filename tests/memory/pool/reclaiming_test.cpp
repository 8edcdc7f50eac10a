// Idle memory comes back, wherever it was left.
#include <atomic>
#include <thread>

#include "memory/pool/fixture.hpp"

namespace moorage::testing {

TEST_F(PoolTest, AFreeDuringTheWaitDoesNotSpoilThePagesBesideIt) {
  open(64_MiB);
  CUstream busy = held_stream();
  static void* small = take(4096, busy);
  give(take(60_MiB, busy));
  // This runs when the pool waits for the stream, and makes no CUDA call.
  moorage_sim_hold(busy);
  ASSERT_OK(cu.cuLaunchHostFunc(busy, [](void*) { give(small); }, nullptr));
  CUstream other = new_stream();
  EXPECT_NE(take(56_MiB, other), nullptr);
}

TEST_F(PoolTest, AThreadThatKeepsAllocatingDoesNotKeepItsIdlePages) {
  open(64_MiB);
  CUstream busy = held_stream();
  std::atomic<bool> stop{false};
  std::thread churning{[&] {
    while (!stop) give(take(4096, busy));
  }};
  for (int round = 0; round < 50; ++round) {
    give(take(48_MiB, busy));
    give(take(48_MiB));
  }
  stop = true;
  churning.join();
  EXPECT_EQ(stats().failures, 0);
}

TEST_F(Guarded, ACaptureCanHaveTheMemoryOfGraphsThatAreGone) {
  open(64_MiB);
  CUstream stream = new_stream();
  for (int round = 0; round < 4; ++round) {
    ASSERT_OK(cu.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    give(take(40_MiB, stream), stream);
    void* output = take(round % 2 == 0 ? 40_MiB : 0, stream);
    CUgraph graph = nullptr;
    ASSERT_OK(cu.cuStreamEndCapture(stream, &graph));
    give(output, stream);
    EXPECT_OK(cu.cuGraphDestroy(graph));
    moorage_sim_settle();
  }
  EXPECT_EQ(moorage_sim_violations(), 0);
}

TEST_F(PoolTest, AGraphsOutputIsNotReusedWhileItsStreamStillReadsIt) {
  open(64_MiB);
  CUstream stream = new_stream();
  ASSERT_OK(cu.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  void* output = take(40_MiB, stream);
  CUgraph graph = nullptr;
  ASSERT_OK(cu.cuStreamEndCapture(stream, &graph));
  moorage_sim_hold(stream);
  EXPECT_OK(cu.cuMemsetD8Async(address_of(output), 1, 64, stream));
  give(output, stream);
  EXPECT_OK(cu.cuGraphDestroy(graph));
  moorage_sim_settle();
  EXPECT_NE(take(40_MiB), nullptr);
  EXPECT_EQ(moorage_sim_range_busy(address_of(output), 64), 0);
}

TEST_F(Guarded, ShortLivedStreamsDoNotGrowThePoolWithoutEnd) {
  open(8_GiB);
  for (int round = 0; round < 60; ++round) {
    CUstream stream = new_stream();
    give(take(100_MiB, stream), MOORAGE_STREAM_ORIGIN);
    EXPECT_OK(cu.cuStreamDestroy(stream));
  }
  EXPECT_LE(stats().peak_held_bytes, 700_MiB);
}

TEST_F(PoolTest, IdlePlainAllocationsCountAsAvailable) {
  open(100_MiB, MOORAGE_MEMORY_PLAIN);
  void* first = take(40_MiB);
  give(take(50_MiB));
  give(first);
  std::uint64_t available = 0;
  EXPECT_DONE(moorage_pool_available(pool, &available));
  EXPECT_EQ(available, 100_MiB);
  EXPECT_NE(take(available), nullptr);
}

TEST_F(PoolTest, TrimmingPlainAllocationsKeepsTheConfiguredSize) {
  options.size_bytes = 64_MiB;
  open(128_MiB, MOORAGE_MEMORY_PLAIN);
  void* whole = take(64_MiB);
  take(1_MiB);
  give(whole);
  EXPECT_DONE(moorage_pool_trim(pool, 0));
  EXPECT_GE(stats().held_bytes, 64_MiB);
}

}  // namespace moorage::testing
