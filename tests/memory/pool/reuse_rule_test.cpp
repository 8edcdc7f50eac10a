// Memory leaves its stream only after all the work that was queued before its free, in every
// context, and finding that out ruins no capture.
#include <future>
#include <thread>

#include "memory/pool/fixture.hpp"

namespace moorage::testing {

class ReuseRule : public PoolTest, public ::testing::WithParamInterface<moorage_memory> {
 protected:
  void TearDown() override {
    EXPECT_EQ(moorage_sim_violations(), 0) << moorage_sim_last_violation();
    PoolTest::TearDown();
  }

  CUstream begin_capture(CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL) {
    CUstream stream = new_stream();
    EXPECT_OK(cu.cuStreamBeginCapture(stream, mode));
    return stream;
  }

  void end_capture(CUstream stream) {
    CUgraph graph = nullptr;
    EXPECT_OK(cu.cuStreamEndCapture(stream, &graph));
  }

  template <typename Work>
  void on_another_thread(Work work) {
    std::thread{[&] {
      ASSERT_OK(cu.cuCtxSetCurrent(context));
      work();
    }}.join();
  }
};
using GuardedReuseRule = ReuseRule;
const auto kBothStores = ::testing::Values(MOORAGE_MEMORY_DEVICE, MOORAGE_MEMORY_PLAIN);
INSTANTIATE_TEST_SUITE_P(, ReuseRule, kBothStores);
INSTANTIATE_TEST_SUITE_P(, GuardedReuseRule, kBothStores);

TEST_P(ReuseRule, AThirdStreamDoesNotGetWhatASecondStillReads) {
  for (const std::uint64_t limit : {1_GiB, 64_MiB}) {
    open(limit, GetParam());
    void* block = take(64_MiB, held_stream());
    queue_use(nullptr, block, 64_MiB);
    give(block);
    EXPECT_FALSE(is_busy(take(64_MiB, held_stream()), 64_MiB));
    EXPECT_EQ(stats().waits, limit == 64_MiB ? 1 : 0);
  }
}

TEST_P(ReuseRule, ATrimWaitsForAStreamThatWasNeverRecorded) {
  open(1_GiB, GetParam());
  void* block = take(64_MiB, held_stream());
  queue_use(new_stream(), block, 64_MiB);
  give(block);
  EXPECT_DONE(moorage_pool_trim(pool, 0));
  EXPECT_EQ(stats().held_bytes, 0);
}

TEST_P(ReuseRule, ATrimWaitsForTheDefaultStreamOfEveryContext) {
  for (CUcontext other : {new_context(), context_of(new_green_context())}) {
    open(1_GiB, GetParam());
    ASSERT_OK(cu.cuCtxSetCurrent(other));
    void* block = take(64_MiB);
    queue_use(nullptr, block, 64_MiB);
    give(block, nullptr);
    ASSERT_OK(cu.cuCtxSetCurrent(context));
    EXPECT_DONE(moorage_pool_trim(pool, 0));
    EXPECT_EQ(stats().held_bytes, 0);
  }
}

TEST_P(GuardedReuseRule, AContextThatThePoolNeverSawCurrentIsWaitedFor) {
  CUcontext other = new_context();
  open(1_GiB, GetParam());
  void* block = take(64_MiB);
  ASSERT_OK(cu.cuCtxSetCurrent(other));
  queue_use(nullptr, block, 64_MiB);
  ASSERT_OK(cu.cuCtxSetCurrent(context));
  give(block);
  EXPECT_DONE(moorage_pool_trim(pool, 0));
  EXPECT_EQ(stats().held_bytes, 0);
}

TEST_P(GuardedReuseRule, AFailureToLeaveAnotherContextPutsNoMemoryInIt) {
  open(1_GiB, GetParam());
  give(take(32_MiB, held_stream()));
  CUcontext other = new_context();
  ASSERT_OK(cu.cuCtxSetCurrent(context));
  CUstream stream = held_stream();
  ASSERT_EQ(moorage_sim_fail_nth("cuCtxPopCurrent", 1, CUDA_ERROR_UNKNOWN), 0);
  void* block = take(64_MiB, stream);
  ASSERT_OK(DRIVER(cuCtxDestroy)(other));
  ASSERT_OK(cu.cuCtxSetCurrent(context));
  queue_use(stream, block, 64_MiB);
}

TEST_P(ReuseRule, EachContextHasItsOwnStreamZeroAndMayBeDestroyed) {
  open(1_GiB, GetParam());
  CUcontext other = new_context();
  ASSERT_OK(cu.cuCtxSetCurrent(other));
  void* block = take(64_MiB);
  queue_use(nullptr, block, 64_MiB);
  give(block, nullptr);
  EXPECT_EQ(take(64_MiB), block);
  give(block);
  ASSERT_OK(cu.cuCtxSetCurrent(context));
  EXPECT_NE(take(64_MiB), block);
  ASSERT_OK(DRIVER(cuCtxDestroy)(other));
  EXPECT_DONE(moorage_pool_trim(pool, 0));
  EXPECT_EQ(stats().held_bytes, 64_MiB);
}

TEST_P(ReuseRule, EachThreadHasItsOwnPerThreadStream) {
  open(1_GiB, GetParam());
  void* block = nullptr;
  on_another_thread([&] {
    block = take(64_MiB, CU_STREAM_PER_THREAD);
    queue_use(CU_STREAM_PER_THREAD, block, 64_MiB);
    give(block, CU_STREAM_PER_THREAD);
  });
  on_another_thread([&] { EXPECT_NE(take(64_MiB, CU_STREAM_PER_THREAD), block); });
}

TEST_P(ReuseRule, AClosedArenaWaitsForLaunchesThatCameAfterItsFrees) {
  open(64_MiB, GetParam());
  moorage_arena arena = 0;
  void* block = nullptr;
  ASSERT_DONE(moorage_arena_open(pool, &arena));
  ASSERT_DONE(moorage_arena_allocate(client, arena, 48_MiB, nullptr, &block));
  give(block);
  give(take(16_MiB));
  EXPECT_DONE(moorage_pool_trim(pool, 0));
  queue_use(new_stream(), block, 48_MiB);
  ASSERT_DONE(moorage_arena_close(pool, arena));
  EXPECT_FALSE(is_busy(take(48_MiB), 48_MiB));
}

TEST_P(ReuseRule, BlocksOfEveryStreamDoNotRuinACaptureWhileMemoryIsFree) {
  open(MOORAGE_DEFAULT, GetParam());
  give(take(256_MiB, MOORAGE_STREAM_ANY));
  CUstream capturing = begin_capture();
  take(1_MiB, MOORAGE_STREAM_ANY);
  take(512_MiB, MOORAGE_STREAM_ANY);
  end_capture(capturing);
  EXPECT_EQ(stats().waits, 0);
}

TEST_P(ReuseRule, BlocksOfEveryStreamDoNotPileUpWithoutEnd) {
  open(MOORAGE_DEFAULT, GetParam());
  for (int i = 0; i < 100; ++i) give(take(256_MiB, MOORAGE_STREAM_ANY));
  EXPECT_LE(stats().peak_held_bytes, has_guard() ? 256_MiB : 9_GiB);
  EXPECT_EQ(stats().waits, 0);
}

TEST_P(GuardedReuseRule, NoCallRuinsAnotherThreadsCapture) {
  open(64_MiB, GetParam());
  void* earlier = take(32_MiB, MOORAGE_STREAM_ANY);
  void* later = take(32_MiB);
  queue_use(new_stream(), earlier, 32_MiB);
  give(earlier);
  CUstream capturing = begin_capture();
  on_another_thread([&] {
    give(later);
    EXPECT_DONE(moorage_pool_trim(pool, 0));
    EXPECT_EQ(stats().held_bytes, 32_MiB);
    std::uint64_t available = 0;
    EXPECT_DONE(moorage_pool_available(pool, &available));
    EXPECT_EQ(available, 32_MiB);
    EXPECT_EQ(take(32_MiB), later);
    give(later);
  });
  EXPECT_TRUE(is_refused(48_MiB, held_stream()));
  EXPECT_THAT(moorage_last_error(), HasSubstr("not usable until a capture ends 32.00 MiB"));
  end_capture(capturing);
  EXPECT_DONE(moorage_pool_trim(pool, 0));
  EXPECT_EQ(stats().held_bytes, 0);
}

TEST_P(GuardedReuseRule, AThreadThatIsShortOfMemoryOutwaitsAnothersCapture) {
  open(64_MiB, GetParam());
  void* block = take(48_MiB);
  CUstream other = held_stream();
  CUstream capturing = begin_capture();
  give(block);
  auto waiter = std::async(std::launch::async, [&] { return take(48_MiB, other); });
  EXPECT_EQ(waiter.wait_for(std::chrono::milliseconds{100}), std::future_status::timeout);
  end_capture(capturing);
  EXPECT_NE(waiter.get(), nullptr);
}

TEST_P(GuardedReuseRule, BesideACaptureNothingWaitsWhileMemoryIsFree) {
  open(MOORAGE_DEFAULT, GetParam());
  CUstream lagging = new_stream();
  void* recorded = take(1_MiB);
  void* pile = take(9_GiB, MOORAGE_STREAM_ANY);
  queue_use(lagging, recorded, 1_MiB);
  EXPECT_DONE(moorage_record_stream(recorded, lagging));
  give(recorded);
  CUstream capturing = begin_capture();
  give(pile);
  take(64_MiB);
  end_capture(capturing);
  EXPECT_EQ(stats().waits, 0);
}

TEST_P(GuardedReuseRule, AFreeThatRacesTheStartOfACaptureHarmsNeither) {
  open(1_GiB, GetParam());
  CUstream stream = new_stream();
  std::atomic<bool> stop{false};
  const std::jthread captures{[&] {
    ASSERT_OK(cu.cuCtxSetCurrent(context));
    for (CUgraph graph = nullptr; !stop && !HasFailure(); cu.cuGraphDestroy(graph)) {
      EXPECT_OK(cu.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
      EXPECT_OK(cu.cuStreamEndCapture(stream, &graph));
    }
  }};
  for (int round = 0; round < 5000 && !HasFailure(); ++round) {
    void* block = take(4_KiB);
    EXPECT_DONE(moorage_record_stream(block, stream));
    give(block);
  }
  stop = true;
}

TEST_P(GuardedReuseRule, ClosingAContextHoldsUpNoAllocation) {
  open(1_GiB, GetParam());
  give(take(128_MiB, held_stream()));
  CUcontext other = new_context();
  ASSERT_OK(cu.cuCtxPushCurrent(other));
  Gate gate{nullptr};
  ASSERT_OK(cu.cuCtxPopCurrent(&other));
  auto closing = std::async(std::launch::async, DRIVER(cuCtxDestroy), other);
  while (moorage_sim_calls("cuCtxDestroy") == 0) std::this_thread::yield();
  take(256_MiB);
  EXPECT_EQ(closing.wait_for(std::chrono::seconds{0}), std::future_status::timeout);
  gate.open();
}

TEST_P(ReuseRule, AStreamOfAnotherContextOrGpuIsWaitedFor) {
  CUcontext peer = nullptr;
  ASSERT_OK(cu.cuDevicePrimaryCtxRetain(&peer, 1));
  for (CUcontext other : {new_context(), peer}) {
    open(64_MiB, GetParam());
    ASSERT_OK(cu.cuCtxSetCurrent(other));
    CUstream stream = new_stream();
    ASSERT_OK(cu.cuCtxSetCurrent(context));
    void* block = take(64_MiB, stream);
    queue_use(stream, block, 64_MiB);
    give(block, stream);
    EXPECT_FALSE(is_busy(take(64_MiB), 64_MiB));
  }
}

TEST_P(ReuseRule, FencesWorkAfterAPeerIsReset) {
  open(64_MiB, GetParam());
  CUcontext peer = nullptr;
  ASSERT_OK(cu.cuDevicePrimaryCtxRetain(&peer, 1));
  ASSERT_DONE(moorage_pool_allow_peer(pool, 1));
  for (const bool is_opened_again : {false, false, true, false}) {
    give(take(32_MiB));
    EXPECT_DONE(moorage_pool_trim(pool, 0));
    EXPECT_EQ(stats().held_bytes, 0);
    ASSERT_OK(DRIVER(cuDevicePrimaryCtxReset)(1));
    if (is_opened_again) {
      ASSERT_OK(cu.cuDevicePrimaryCtxRetain(&peer, 1));
    }
  }
}

TEST_P(ReuseRule, RecordingABlocksOwnStreamChangesNothing) {
  open(1_GiB, GetParam());
  for (CUstream stream : {new_stream(), CU_STREAM_PER_THREAD}) {
    void* block = take(8_MiB, stream);
    queue_use(stream, block, 8_MiB);
    EXPECT_DONE(moorage_record_stream(block, stream));
    give(block);
    EXPECT_EQ(take(8_MiB, stream), block);
  }
}

TEST_P(GuardedReuseRule, AStreamThatNoClientHoldsNeedsNoDriverCallEither) {
  open(1_GiB, GetParam());
  CUstream stream = new_stream();
  give(take(8_MiB, stream), stream);
  const std::uint64_t calls = moorage_sim_calls(nullptr);
  give(take(8_MiB, stream), stream);
  EXPECT_EQ(moorage_sim_calls(nullptr), calls);
}

TEST_P(GuardedReuseRule, ACaptureThatBeganBeforeThePoolWasMadeCounts) {
  CUstream capturing = begin_capture();
  open(1_GiB, GetParam());
  give(take(32_MiB));
  EXPECT_DONE(moorage_pool_trim(pool, 0));
  end_capture(capturing);
}

TEST_P(GuardedReuseRule, ACaptureThatEndsBadlyStopsCounting) {
  open(1_GiB, GetParam());
  CUgraph graph = nullptr;
  EXPECT_OK(cu.cuStreamDestroy(begin_capture()));
  CUstream stream = begin_capture();
  EXPECT_EQ(cu.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL),
            CUDA_ERROR_ILLEGAL_STATE);
  on_another_thread([&] {
    EXPECT_EQ(cu.cuStreamEndCapture(stream, &graph), CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
  });
  CUcontext other = new_context();
  ASSERT_OK(cu.cuCtxPushCurrent(other));
  begin_capture();
  ASSERT_OK(DRIVER(cuCtxDestroy)(other));

  give(take(32_MiB));
  EXPECT_DONE(moorage_pool_trim(pool, 0));
  EXPECT_EQ(stats().held_bytes, 0);
}

TEST_P(ReuseRule, AnOlderDriverMovesMemoryOnlyUnderPressure) {
  ASSERT_EQ(moorage_sim_fail_randomly("cuCtxRecordEvent", 1, CUDA_ERROR_NOT_SUPPORTED, 1), 0);
  open(128_MiB, GetParam());
  void* block = take(64_MiB);
  queue_use(new_stream(), block, 64_MiB);
  give(block);
  EXPECT_NE(take(64_MiB, held_stream()), block);
  EXPECT_EQ(stats().waits, 0);
  EXPECT_FALSE(is_busy(take(64_MiB, held_stream()), 64_MiB));
}

TEST_P(ReuseRule, AThreadThatWaitsHoldsUpNoOther) {
  open(128_MiB, GetParam());
  CUstream busy = held_stream();
  CUstream other = held_stream();
  CUstream third = held_stream();
  give(take(96_MiB, busy));
  Gate gate{busy};
  void* block = take(96_MiB, busy);
  give(block);
  auto waiter = std::async(std::launch::async, [&] { return take(64_MiB, other); });
  while (moorage_sim_calls("cuEventSynchronize") == 0) std::this_thread::yield();

  // New pages, and pages that the waiter is after but that their own stream may have at once.
  give(take(16_MiB, third));
  EXPECT_EQ(take(8_MiB, busy), block);
  EXPECT_EQ(waiter.wait_for(std::chrono::seconds{0}), std::future_status::timeout);
  gate.open();
  EXPECT_NE(waiter.get(), nullptr);
}

TEST_F(Guarded, AnImportThatIsClosedDuringACaptureGoesLater) {
  open(64_MiB);
  moorage_ticket ticket;
  void* view = nullptr;
  ASSERT_DONE(moorage_export(take(4_MiB), &ticket));
  ASSERT_DONE(moorage_import(&ticket, 0, &view));
  queue_use(nullptr, view, 4_MiB);
  CUstream stream = new_stream();
  CUgraph graph = nullptr;
  ASSERT_OK(cu.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  EXPECT_DONE(moorage_import_close(view));
  EXPECT_OK(cu.cuStreamEndCapture(stream, &graph));
  EXPECT_EQ(moorage_sim_calls("cuMemUnmap"), 0);
  ASSERT_DONE(moorage_import(&ticket, 0, &view));
  EXPECT_EQ(moorage_sim_calls("cuMemUnmap"), 2);
  EXPECT_EQ(moorage_sim_violations(), 0) << moorage_sim_last_violation();
}

}  // namespace moorage::testing
