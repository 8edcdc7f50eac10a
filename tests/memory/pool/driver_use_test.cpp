// What the pool asks of the driver, which only the simulator can tell.
#include <sys/wait.h>

#include <cstdlib>
#include <cstring>
#include <thread>

#include "memory/pool/fixture.hpp"

namespace moorage::testing {

TEST(SharedPool, DoesNotStartCudaBeforeTheFirstAllocation) {
  moorage_pool* pool = nullptr;
  moorage_client* client = nullptr;
  moorage_stats stats;
  ASSERT_DONE(moorage_pool_get(0, &pool));
  ASSERT_DONE(moorage_client_get(pool, "quiet", &client));
  ASSERT_DONE(moorage_pool_stats(pool, &stats, sizeof stats));
  ASSERT_DONE(moorage_pool_trim(pool, 0));
  EXPECT_EQ(moorage_sim_calls(nullptr), 0);
  EXPECT_EQ(moorage_pool_destroy(pool), MOORAGE_INVALID_ARGUMENT);
}

TEST(SharedPool, RefusesAMalformedVariable) {
  setenv("MOORAGE_POOL_LIMIT", "1GiB", 1);
  moorage_pool* pool = nullptr;
  EXPECT_EQ(moorage_pool_get(0, &pool), MOORAGE_INVALID_ARGUMENT);
  EXPECT_THAT(moorage_last_error(), HasSubstr("MOORAGE_POOL_LIMIT is '1GiB'"));
}

TEST_F(PoolTest, AWarmPoolMakesNoDriverCall) {
  open(1_GiB);
  CUstream stream = held_stream();
  const auto round = [&] {
    for (CUstream on : {CUstream{}, stream}) {
      void* first = take(100_MiB, on);
      give(take(1000, on), on);
      give(first);
    }
  };
  for (int i = 0; i < 4; ++i) round();
  const std::uint64_t calls = moorage_sim_calls(nullptr);
  round();
  EXPECT_EQ(moorage_sim_calls(nullptr), calls);
}

TEST_F(PoolTest, WithoutVirtualMemoryItRunsOnPlainAllocations) {
  moorage_sim_set_virtual_memory(0);
  open(64_MiB);
  give(take(40_MiB));
  mark(take(60_MiB), 60_MiB, 1);
  EXPECT_EQ(moorage_sim_calls("cuMemAlloc"), 2);
  EXPECT_EQ(moorage_sim_calls("cuMemCreate"), 0);
}

TEST_F(PoolTest, AnImpossibleRequestTakesNothingAndWaitsForNothing) {
  open(MOORAGE_DEFAULT);
  give(take(1_MiB));
  const std::uint64_t pages = moorage_sim_calls("cuMemCreate");
  EXPECT_TRUE(is_refused(40_GiB));
  EXPECT_EQ(moorage_sim_calls("cuMemCreate"), pages);
  EXPECT_EQ(stats().waits, 0);
}

TEST_F(PoolTest, ANewStreamWithADestroyedOnesHandleDoesNotInheritItsBlocks) {
  open(64_MiB);
  CUstream old_stream = new_stream();
  void* block = take(8_MiB, old_stream);
  moorage_sim_hold(old_stream);
  EXPECT_OK(cu.cuMemsetD8Async(address_of(block), 1, 64, old_stream));
  give(block, old_stream);
  EXPECT_OK(cu.cuStreamDestroy(old_stream));
  CUstream reborn = new_stream();
  ASSERT_EQ(reborn, old_stream);
  EXPECT_NE(take(8_MiB, reborn), block);
  EXPECT_EQ(moorage_sim_violations(), 0);
}

TEST_F(PoolTest, APeerMayUseBlocksAndItsStreamsAreWaitedFor) {
  open(32_MiB);
  void* earlier = take(16_MiB);
  ASSERT_DONE(moorage_pool_allow_peer(pool, 1));
  void* later = take(16_MiB);
  CUcontext peer = nullptr;
  ASSERT_OK(cu.cuDevicePrimaryCtxRetain(&peer, 1));
  ASSERT_OK(cu.cuCtxSetCurrent(peer));
  moorage_sim_hold(nullptr);
  for (void* block : {earlier, later}) {
    EXPECT_OK(cu.cuMemsetD8Async(address_of(block), 1, 64, nullptr));
    EXPECT_DONE(moorage_record_peer_stream(block, nullptr, 1));
    give(block);
  }
  EXPECT_EQ(moorage_sim_range_busy(address_of(earlier), 32_MiB), 1);
  EXPECT_EQ(take(32_MiB), earlier);
  EXPECT_EQ(moorage_sim_range_busy(address_of(earlier), 32_MiB), 0);
}

TEST_F(PoolTest, ADeviceThatIsNoPeerIsRefusedAndNothingIsLost) {
  open(32_MiB);
  EXPECT_EQ(moorage_pool_allow_peer(pool, 99), MOORAGE_INVALID_ARGUMENT);
  void* block = take(32_MiB);
  EXPECT_EQ(moorage_record_peer_stream(block, nullptr, 99), MOORAGE_INVALID_ARGUMENT);
  EXPECT_THAT(moorage_last_error(), HasSubstr("no GPU 99"));
  EXPECT_DONE(moorage_record_peer_stream(block, nullptr, 1));
  moorage_sim_fail_nth("cuDevicePrimaryCtxRetain", 1, CUDA_ERROR_OUT_OF_MEMORY);
  give(block);
  EXPECT_EQ(take(32_MiB), block);
}

TEST_F(PoolTest, TheLegacyStreamByNameIsTheDefaultStream) {
  open(32_MiB);
  give(take(1_MiB));
  const std::uint64_t calls = moorage_sim_calls(nullptr);
  give(take(1_MiB, CU_STREAM_LEGACY), CU_STREAM_LEGACY);
  EXPECT_NE(moorage_try_allocate(client, 1_MiB, CU_STREAM_LEGACY), nullptr);
  EXPECT_EQ(moorage_sim_calls(nullptr), calls);
}

TEST_F(PoolTest, InAForkedChildFreesAreHarmlessAndAllocationsAreRefused) {
  open(64_MiB);
  void* block = take(1_MiB);
  const pid_t child = fork();
  if (child == 0) {
    void* other = nullptr;
    const bool right = moorage_free(block, nullptr) == MOORAGE_OK &&
                       moorage_allocate(client, 1, nullptr, &other) == MOORAGE_FAILED;
    _exit(right ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(SharedPool, AChildForkedDuringTheFirstAllocationNeverHangs) {
  const auto trial = [](std::chrono::microseconds delay) {
    moorage_pool* pool = nullptr;
    moorage_client* client = nullptr;
    void* block = nullptr;
    std::thread first{[&] {
      moorage_pool_get(0, &pool);
      moorage_client_get(pool, "first", &client);
      moorage_allocate(client, 1, nullptr, &block);
    }};
    std::this_thread::sleep_for(delay);
    const pid_t child = fork();
    if (child == 0) {
      alarm(20);
      // The shared pool would start a thread, which TSan does not allow after such a fork.
#ifdef __SANITIZE_THREAD__
      const bool is_separate = true;
#else
      const bool is_separate = client == nullptr;
#endif
      const moorage_pool_options options = MOORAGE_POOL_OPTIONS_INIT;
      if (is_separate && moorage_pool_create(&options, &pool) == MOORAGE_OK) {
        moorage_client_get(pool, "second", &client);
      }
      const moorage_status status = moorage_allocate(client, 1, nullptr, &block);
      _exit(status == MOORAGE_OK || std::strstr(moorage_last_error(), "forked") != nullptr ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    first.join();
    return status;
  };
  for (int i = 0; i < 20; ++i) {
    const pid_t parent = fork();
    if (parent == 0) _exit(trial(std::chrono::microseconds{i * i * 10}) == 0 ? 0 : 1);
    int status = -1;
    waitpid(parent, &status, 0);
    EXPECT_EQ(status, 0) << "trial " << i;
  }
}

TEST_F(PoolTest, NoFailureOfTheDriverLosesAFreedBlock) {
  open(32_MiB);
  CUstream stream = new_stream();
  CUstream other = new_stream();
  for (const char* function :
       {"cuCtxPushCurrent", "cuStreamIsCapturing", "cuStreamGetId", "cuEventCreate",
        "cuEventRecord", "cuThreadExchangeStreamCaptureMode"}) {
    for (CUstream named : {stream, other}) {
      void* block = take(32_MiB, stream);
      queue_use(named, block, 32_MiB);
      ASSERT_OK(cu.cuCtxSetCurrent(nullptr));
      moorage_sim_fail_randomly(function, 1, CUDA_ERROR_UNKNOWN, 1);
      give(block, named);
      moorage_sim_clear_faults();
      give(block = take(32_MiB));
      EXPECT_FALSE(is_busy(block, 32_MiB)) << function;
    }
  }
}

TEST_F(PoolTest, FreeAddressesOfAStreamCanBeClaimed) {
  open(32_MiB);
  void* block = take(3_MiB);
  EXPECT_EQ(moorage_arena_claim(client, 0, block, 1), MOORAGE_INVALID_ARGUMENT);
  give(block);
  EXPECT_DONE(moorage_arena_claim(client, 0, block, 1_MiB));
  EXPECT_EQ(stats().live_bytes, 1_MiB);
}

TEST_F(PoolTest, TheShortageHandlerGetsOneChance) {
  open(32_MiB);
  static void* cached = take(32_MiB);
  moorage_on_shortage([] { give(std::exchange(cached, nullptr)); });
  EXPECT_NE(take(32_MiB), nullptr);
  EXPECT_TRUE(is_refused(1));
}

}  // namespace moorage::testing
