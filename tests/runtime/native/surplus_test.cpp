// Freed memory is the GPU's again when the driver's would be, unless the program keeps wanting it.
#include "runtime/native/fixture.hpp"

namespace moorage::testing {

using ServedSurplus = Native;

TEST_F(ServedSurplus, ManyMediumBlocksHaveGoneBackWhenTheLastFreeReturns) {
  std::vector<CUdeviceptr> blocks(400);
  for (CUdeviceptr& block : blocks) block = allocate(1_MiB + 1);
  for (const std::size_t first : {0U, 1U}) {
    for (std::size_t i = first; i < blocks.size(); i += 2) EXPECT_OK(cu.cuMemFree(blocks[i]));
  }
  EXPECT_LE(stats().held_bytes, 128_MiB);
}

TEST_F(ServedSurplus, AFreedBlockGoesBackBesideLargerPagesOfTheProgramsOwn) {
  const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                       .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE}};
  CUmemGenericAllocationHandle pages = 0;
  EXPECT_OK(cu.cuMemCreate(&pages, 512_MiB, &properties, 0));
  EXPECT_OK(cu.cuMemFree(allocate(300_MiB)));
  EXPECT_GE(stats().held_bytes, 512_MiB);
  EXPECT_LE(stats().held_bytes, 512_MiB + 64_MiB);
  EXPECT_OK(cu.cuMemRelease(pages));
}

TEST_F(ServedSurplus, AStreamsBlocksHaveGoneBackWhenItHasBeenWaitedFor) {
  CUstream stream = new_stream();
  Gate endless{new_stream()};
  std::vector<CUdeviceptr> blocks(100);
  for (CUdeviceptr& block : blocks) block = allocate_on(stream, 8_MiB);
  for (const CUdeviceptr block : blocks) EXPECT_OK(free_on(stream, block));
  EXPECT_OK(cu.cuStreamSynchronize(stream));
  EXPECT_LE(stats().held_bytes, 64_MiB);
  endless.open();
}

TEST_F(ServedSurplus, AFreeThatWasStillQueuedGoesBackAtALaterWait) {
  CUstream stream = new_stream();
  const CUdeviceptr block = allocate_on(stream, 600_MiB);
  Gate gate{stream};
  EXPECT_OK(free_on(stream, block));
  EXPECT_OK(cu.cuStreamSynchronize(new_stream()));
  EXPECT_GE(stats().held_bytes, 600_MiB);
  gate.open();
  EXPECT_OK(cu.cuCtxSynchronize());
  EXPECT_LE(stats().held_bytes, 64_MiB);
}

TEST_F(ServedSurplus, MemoryThatIsWantedAgainOnlyLaterIsNoHabit) {
  CUstream stream = new_stream();
  EXPECT_OK(free_on(stream, allocate_on(stream, 600_MiB)));
  EXPECT_TRUE(comes_to_hold_at_most(64_MiB));
  std::this_thread::sleep_for(std::chrono::milliseconds{1100});
  EXPECT_OK(free_on(stream, allocate_on(stream, 600_MiB)));
  EXPECT_OK(cu.cuStreamSynchronize(stream));
  EXPECT_LE(stats().held_bytes, 64_MiB);
}

TEST_F(ServedSurplus, AHabitKeepsItsOwnSizeAndNoMore) {
  constexpr int kRounds = 200;
  const std::uint64_t takes = stats().driver_takes;
  const CUdeviceptr weights = allocate(700_MiB);
  for (int round = 0; round < kRounds; ++round) EXPECT_OK(cu.cuMemFree(allocate(128_MiB)));
  EXPECT_LT(stats().driver_takes - takes, kRounds / 2);
  EXPECT_OK(cu.cuMemFree(weights));
  EXPECT_LE(stats().held_bytes, 128_MiB);
}

}  // namespace moorage::testing
