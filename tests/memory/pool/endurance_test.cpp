// Patterns that must not use up addresses, host memory or time, however long they go on.
#include <malloc.h>
#include <sys/resource.h>

#include <random>

#include "memory/pool/fixture.hpp"

namespace moorage::testing {

class Growing : public PoolTest,
                public ::testing::WithParamInterface<std::tuple<moorage_memory, std::uint64_t>> {
 protected:
  void SetUp() override {
    if (std::get<0>(GetParam()) == MOORAGE_MEMORY_SYSTEM) {
      setenv("MOORAGE_SIMULATE", "azure-nd-h100-v5", 1);
    }
    PoolTest::SetUp();
  }
};

// At a sixteenth of the sizes at which a 32 GB GPU would meet it.
TEST_P(Growing, BlocksThatAreKeptDoNotChopUpTheMemory) {
  const auto [memory, kept] = GetParam();
  options.host_limit_bytes = 0;
  for (const bool is_kept_first : {true, false}) {
    open(2_GiB, memory);
    for (std::uint64_t step = 0; step < 250 && !HasFailure(); ++step) {
      void* large = take(128_MiB + step * 2'500'000);
      if (is_kept_first) take(kept);
      give(large);
      if (!is_kept_first) take(kept);
      if (step % 50 == 49) {
        EXPECT_DONE(moorage_pool_trim(pool, 0));
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(
    , Growing,
    ::testing::Combine(::testing::Values(MOORAGE_MEMORY_DEVICE, MOORAGE_MEMORY_PLAIN,
                                         MOORAGE_MEMORY_OVERFLOW, MOORAGE_MEMORY_MANAGED,
                                         MOORAGE_MEMORY_SYSTEM),
                       ::testing::Values(1_MiB, 1_MiB + 1, 2_MiB + 1)));

TEST_F(PoolTest, AnotherStreamsLesserBlockDoesNotKeepAnIdleChunk) {
  open(1_GiB, MOORAGE_MEMORY_PLAIN);
  give(take(512_MiB, held_stream()));
  take(4_MiB, held_stream());
  EXPECT_NE(take(768_MiB), nullptr);
}

TEST_F(PoolTest, AddressesGrowWhenLiveBlocksHaveCutThemUp) {
  open(256_MiB);
  // A block is kept at the end of each large one, whose place is then too short for the next.
  for (std::uint64_t bytes = 80_MiB; bytes < 160_MiB; bytes += 2_MiB) {
    char* large = static_cast<char*>(take(bytes));
    give(large);
    ASSERT_DONE(moorage_arena_claim(client, 0, large + bytes - 2_MiB, 2_MiB));
  }
  EXPECT_GT(moorage_sim_calls("cuMemAddressReserve"), 1);
}

TEST_F(PoolTest, UnderALimitOnAddressesItTakesFewAndSaysWhenTheyRunOut) {
  const std::uint64_t before = process_size().first;
  rlimit limit{};
  getrlimit(RLIMIT_AS, &limit);
  const rlimit tight{before + 16_GiB, limit.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_AS, &tight), 0);
  open(MOORAGE_DEFAULT);
  take(1_MiB);
  // A sanitizer has terabytes of addresses, and our steps are a share of the whole limit.
  if (before < 16_GiB) {
    EXPECT_LE(process_size().first, before + 2_GiB);
    for (const std::uint64_t bytes : {6_GiB, 9_GiB, 12_GiB}) give(take(bytes));
  }
  EXPECT_TRUE(is_refused(20_GiB));
  EXPECT_THAT(moorage_last_error(), HasSubstr("raise `ulimit -v`"));
  setrlimit(RLIMIT_AS, &limit);
}

TEST_F(PoolTest, AmongVeryManyBlocksASecondFreeIsRefusedAtOnce) {
  open(64_MiB);
  std::vector<void*> blocks(20'000);
  for (void*& block : blocks) block = take(512);
  for (std::size_t i = 100; i < 200; ++i) {
    give(blocks[i], nullptr);
    EXPECT_EQ(moorage_free(blocks[i], nullptr), MOORAGE_INVALID_ARGUMENT);
    EXPECT_EQ(moorage_free(blocks[100], nullptr), MOORAGE_INVALID_ARGUMENT);
  }
  EXPECT_EQ(stats().live_bytes, 19'900 * 512);
}

TEST_F(PoolTest, ABlockIsFoundByAnyAddressWithinIt) {
  open(1_GiB);
  std::mt19937 random{5};
  std::vector<std::pair<char*, std::uint64_t>> blocks(2000);
  moorage_block found;
  for (int step = 0; step < 20'000; ++step) {
    auto& [start, bytes] = blocks[random() % blocks.size()];
    if (start != nullptr) {
      ASSERT_DONE(moorage_block_find(start + random() % bytes, &found, sizeof found));
      ASSERT_EQ(found.pointer, start);
      give(start);
      ASSERT_EQ(moorage_block_find(start + bytes - 1, &found, sizeof found),
                MOORAGE_INVALID_ARGUMENT);
    }
    bytes = 1 + random() % (random() % 20 == 0 ? 5_MiB : 20_KiB);
    start = static_cast<char*>(take(bytes));
  }
  EXPECT_EQ(moorage_block_find(&found, &found, sizeof found), MOORAGE_INVALID_ARGUMENT);
}

TEST_F(PoolTest, OnAFullGpuHostPagesAreReusedWithNoWaitAndNoDriverCall) {
  for (const bool by_limit : {true, false}) {
    ASSERT_EQ(moorage_sim_set_capacity(0, by_limit ? 1_GiB : 64_MiB), 0);
    options.headroom_bytes = 0;
    open(by_limit ? 64_MiB : MOORAGE_DEFAULT, MOORAGE_MEMORY_OVERFLOW);
    take(62_MiB);
    const auto round = [&] {
      void* block = take(8_MiB);
      queue_use(nullptr, block, 8_MiB);
      give(block, nullptr);
    };
    round();
    const std::uint64_t calls = moorage_sim_calls(nullptr);
    const std::uint64_t looks = moorage_sim_calls("cuMemGetInfo");
    for (int i = 0; i < 100; ++i) round();
    // Once a second it asks whether others have left the GPU, which a slow machine may meet here.
    if (moorage_sim_calls("cuMemGetInfo") == looks && !by_limit) {
      EXPECT_EQ(moorage_sim_calls(nullptr), calls);
    }
    EXPECT_LT(moorage_sim_calls(nullptr), calls + 50);
    EXPECT_EQ(stats().waits, 0);
  }
}

TEST_F(PoolTest, GraphsAndArenasThatComeAndGoLeaveNothingBehind) {
  open(1_GiB);
  CUstream stream = new_stream();
  const auto round = [&] {
    CUgraph graph = nullptr;
    ASSERT_OK(cu.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    give(take(1024, stream), stream);
    ASSERT_OK(cu.cuStreamEndCapture(stream, &graph));
    ASSERT_OK(cu.cuGraphDestroy(graph));
    moorage_sim_settle();
    moorage_arena arena = 0;
    void* block = nullptr;
    ASSERT_DONE(moorage_arena_open(pool, &arena));
    ASSERT_DONE(moorage_arena_allocate(client, arena, 1024, stream, &block));
    give(block, stream);
    ASSERT_DONE(moorage_arena_close(pool, arena));
  };
  round();
  const std::size_t before = mallinfo2().uordblks;
  for (int i = 0; i < 200; ++i) round();
  EXPECT_DONE(moorage_pool_trim(pool, 0));
  EXPECT_LE(mallinfo2().uordblks, before + 256_KiB);
}

TEST_F(PoolTest, BlocksBehindALaggingStreamCostAFewQueriesEach) {
  open(MOORAGE_DEFAULT);
  CUstream lagging = new_stream();
  moorage_sim_hold(lagging);
  constexpr std::uint64_t kBlocks = 2000;
  for (std::uint64_t i = 0; i < kBlocks; ++i) {
    void* block = take(512_KiB);
    EXPECT_DONE(moorage_record_stream(block, lagging));
    give(block, nullptr);
  }
  EXPECT_EQ(stats().waiting_bytes, kBlocks * 512_KiB);
  EXPECT_LE(moorage_sim_calls("cuEventQuery"), 3 * kBlocks);
}

}  // namespace moorage::testing
