// Sleep and turns between processes. Sizes are in MiB, on a GPU of 32.
#include <gmock/gmock.h>

#include "memory/paging/room_wait.hpp"
#include "memory/sharing/calls.hpp"
#include "memory/sharing/program.hpp"
#include "runtime/process/deep_sleep.hpp"

namespace moorage::testing {
namespace {

using namespace std::chrono_literals;

TEST_F(SharedGpu, ACommandPutsAProgramToSleepAndItsNextWorkBorrowsTheRoomBack) {
  const auto sleeper = start();
  const auto other = start();
  ASSERT_TRUE(sleeper->take(20));
  peers::Call call{peers::Neighbourhood{}.all().at(0), {peers::PeerRequest::Kind::sleep}, 100s};
  EXPECT_THAT(call.wait().text, ::testing::HasSubstr("asleep, with 20.00 MiB on the host"));
  ASSERT_TRUE(other->cache(32));
  EXPECT_EQ(other->mib(kBorrowed), 0U);
  EXPECT_TRUE(eventually([&] { return sleeper->check() == 20 && sleeper->on_host() == 0; }));
  EXPECT_EQ(sleeper->mib(kBorrowed), 20U);
}

/// The block of zeros of the program in this process.
constinit CUdeviceptr zeros = 0;

bool take_zeros(Program& program, std::uint64_t mib) {
  return program([mib](Tenant&) {
           pool::Pool& pool = Tenant::pool();
           zeros = pool.allocate(pool.client("tenant"), mib * 1_MiB, nullptr, {}).address;
           return cuMemsetD8Async(zeros, 0, mib * 1_MiB, nullptr);
         }) == CUDA_SUCCESS;
}

std::uint64_t touch_zeros(Program& program) {
  return program([](Tenant&) { return cuMemsetD8Async(zeros, 0, 1, nullptr); });
}

TEST_F(SharedGpu, WorkFailsInTimeIfNothingCanHoldASleepersPagesAndRunsOnceThereIsRoom) {
  const auto sleeper = start("device", 8);
  const auto other = start();
  ASSERT_TRUE(sleeper->take(4) && take_zeros(*sleeper, 20));
  EXPECT_TRUE((*sleeper)([](Tenant&) {
    paging::patience_for_room = 50ms;
    return peers::sleep_pool(Tenant::pool()).find("needs at least 16.00 MiB of the GPU") !=
           std::string::npos;
  }));
  ASSERT_TRUE(other->take(28));
  EXPECT_EQ(touch_zeros(*sleeper), CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_EQ(sleeper->mib(kHeld), 0U);
  // Later calls do not wait again, whether they run or are captured.
  (*sleeper)([](Tenant&) { paging::patience_for_room = 1h; });
  EXPECT_EQ(touch_zeros(*sleeper), CUDA_ERROR_OUT_OF_MEMORY);
  const auto capture = [](Tenant&) {
    CUgraph graph = nullptr;
    cuStreamBeginCapture(CU_STREAM_PER_THREAD, CU_STREAM_CAPTURE_MODE_RELAXED);
    const CUresult result = cuMemsetD8Async(zeros, 0, 1, CU_STREAM_PER_THREAD);
    cuStreamEndCapture(CU_STREAM_PER_THREAD, &graph);
    return result;
  };
  EXPECT_EQ((*sleeper)(capture), CUDA_ERROR_OUT_OF_MEMORY);
  other->kill();
  EXPECT_EQ(touch_zeros(*sleeper), CUDA_SUCCESS);
  EXPECT_EQ(sleeper->check(), 4U);
}

TEST_F(SharedGpu, ASleepersCopiesKeepTheirRoomAsTheyBecomeHostPages) {
  const auto sleeper = start("device", 8);
  ASSERT_TRUE(sleeper->take(8) && sleeps(*sleeper));
  // Its limit is higher, so it overdraws the sleeper's: what that lets go, it cannot claim again.
  const auto other = start();
  ASSERT_TRUE(other->take(4) && sleeps(*other));
  const auto stranger = start();
  ASSERT_TRUE(stranger->take(32));
  EXPECT_EQ(sleeper->check(), 8U);
  EXPECT_EQ(sleeper->mib(&moorage_stats::host_bytes), 8U);
}

TEST_F(SharedGpu, WhatASleeperHasFreedNeedsNoRoomAtItsWake) {
  const auto sleeper = start("device", 8);
  const auto other = start();
  ASSERT_TRUE(sleeper->take(4) && take_zeros(*sleeper, 20));
  ASSERT_TRUE(sleeps(*sleeper));
  ASSERT_TRUE(other->take(32));
  (*sleeper)([](Tenant&) { pool::Pool::free(zeros, nullptr); });
  EXPECT_EQ(sleeper->check(), 4U);
  EXPECT_EQ(sleeper->on_host(), 4U);
}

TEST_F(SharedGpu, AWakeStopsMakingHostPagesOnceTheGpuHasRoom) {
  const auto sleeper = start("device", 1024);
  (*sleeper)([](Tenant&) { moorage_sim_set_capacity(0, 768_MiB); });
  ASSERT_TRUE(take_zeros(*sleeper, 768) && sleeps(*sleeper));
  const auto wake_as_the_gpu_is_let_go = [](Tenant&) {
    moorage_sim_set_capacity(0, 0);
    moorage_sim_pause("cuMemsetD8Async");  // The first host pages are being cleared.
    const std::jthread wake{[] { peers::bring_home(Tenant::pool()); }};
    const bool is_paused = eventually([] { return moorage_sim_is_paused() != 0; });
    moorage_sim_set_capacity(0, 768_MiB);
    moorage_sim_resume();
    return is_paused;
  };
  ASSERT_TRUE((*sleeper)(wake_as_the_gpu_is_let_go));
  EXPECT_LT(sleeper->mib(&moorage_stats::host_bytes), 768U);
  EXPECT_EQ(sleeper->mib(kHeld), 768U);
}

TEST_F(SharedGpu, AServerGivesUpItsZerosBeforeItsData) {
  const auto server = start("overflow");
  ASSERT_TRUE(server->take(4) && take_zeros(*server, 16) && server->take(4));
  // Now the data has kept copies, so it too could leave without one being made.
  ASSERT_TRUE(sleeps(*server));
  EXPECT_EQ(touch_zeros(*server), CUDA_SUCCESS);
  const std::uint64_t before = server->mib(&moorage_stats::paged_in_bytes);
  (*server)([](Tenant&) { peers::page_out(Tenant::pool(), 16_MiB, pages::Store::cold, true); });
  EXPECT_EQ(server->on_host(), 16U);
  EXPECT_EQ(server->check(), 8U);
  EXPECT_EQ(server->mib(&moorage_stats::paged_in_bytes), before);
}

TEST_F(SharedGpu, ACacheOfZerosIsNotAskedForInPartsAsSmallAsItsLendersKeptCopies) {
  const auto server = start("overflow");
  ASSERT_TRUE(server->take(2) && take_zeros(*server, 28) && sleeps(*server));
  ASSERT_EQ(touch_zeros(*server), CUDA_SUCCESS);
  // Each request for pages takes their digests.
  const auto launches = [](Tenant&) { return moorage_sim_calls("cuLaunchKernel"); };
  const std::uint64_t before = (*server)(launches);
  EXPECT_TRUE(start()->take(28));
  EXPECT_GE(server->on_host(), 26U);
  EXPECT_LE((*server)(launches)-before, 6U);
}

TEST_F(SharedGpu, ServersTakeTurnsOnTheHostTooIfAStrangerHasMostOfTheGpu) {
  const std::array servers{start("overflow", 24), start("overflow", 24)};
  for (const auto& server : servers) {
    ASSERT_TRUE(server->take(2) && take_zeros(*server, 22));
    ASSERT_TRUE(sleeps(*server));
  }
  const auto stranger = start();
  ASSERT_TRUE(stranger->take(24));
  for (std::size_t turn = 0; turn < 3; ++turn) {
    Program& server = *servers.at(turn % 2);
    EXPECT_EQ(touch_zeros(server), CUDA_SUCCESS);
    EXPECT_EQ(server.check(), 2U);
  }
}

TEST_F(SharedGpu, ProgramsThatPageTakeTurnsAndOweNothing) {
  const std::array servers{start("overflow"), start("paged")};
  for (const auto& server : servers) ASSERT_TRUE(server->take(24));
  for (int turn = 0; turn < 2; ++turn) {
    Program& server = *servers.at(static_cast<std::size_t>(turn));
    EXPECT_TRUE(eventually([&] { return server.check() == 24 && server.on_host() == 0; }));
    EXPECT_EQ(server.mib(kLent) + server.mib(kBorrowed), 0U);
  }
}

TEST_F(SharedGpu, DeepSleepersComeBackAtOnceForEachOthersRoom) {
  const std::array servers{start("overflow"), start("overflow"), start("paged")};
  for (const auto& server : servers) ASSERT_TRUE(server->take(24));
  const auto sleep_deeply = [](Tenant&) { return runtime::sleep_deeply().refusal.empty(); };
  for (int round = 0; round < 2; ++round) {
    for (const auto& server : servers)
      ASSERT_TRUE(eventually([&] { return (*server)(sleep_deeply) != 0; }));
    for (const auto& server : servers) server->begin([](Tenant& it) { return it.check(); });
    for (const auto& server : servers) EXPECT_EQ(server->answer(), 24U);
  }
}

}  // namespace
}  // namespace moorage::testing
