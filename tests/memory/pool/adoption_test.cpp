// Lanes pass from stream to stream, so that memory grows with what is live and not with the
// streams.
#include <ranges>

#include "memory/pool/fixture.hpp"

namespace moorage::testing {

class Adoption : public PoolTest {
 protected:
  void TearDown() override {
    EXPECT_EQ(moorage_sim_violations(), 0) << moorage_sim_last_violation();
    PoolTest::TearDown();
  }

  /// New streams, each with a live block of 4 KiB.
  std::vector<CUstream> crowd(std::size_t count) {
    std::vector<CUstream> streams(count);
    for (CUstream& stream : streams) take(4_KiB, stream = held_stream());
    return streams;
  }
};
using GuardedAdoption = Adoption;

TEST_F(Adoption, ThousandsOfHeldStreamsShareAFewPages) {
  for (const moorage_memory memory : {MOORAGE_MEMORY_DEVICE, MOORAGE_MEMORY_PLAIN}) {
    open(1_GiB, memory);
    crowd(2000);
    EXPECT_LE(stats().held_bytes, 48_MiB);
  }
}

TEST_F(Adoption, TasksThatAlsoFreeStayWithinAShareOfTheLimit) {
  open(256_MiB);
  for (int task = 0; task < 1000; ++task) {
    CUstream stream = new_stream();
    take(1_KiB, stream);
    give(take(64_KiB, stream), stream);
    EXPECT_OK(cu.cuStreamDestroy(stream));
  }
  EXPECT_LE(stats().held_bytes, has_guard() ? 32_MiB : 80_MiB);
}

TEST_F(Adoption, AnEarlierTenantsBlockKeepsItsStreamAndWaitsForTheWholeContext) {
  open(1_GiB);
  CUstream first = held_stream();
  void* block = take(4_KiB, first);
  const std::vector<CUstream> others = crowd(100);
  moorage_block facts;
  ASSERT_DONE(moorage_block_get(block, &facts, sizeof facts));
  EXPECT_EQ(facts.stream, first);

  queue_use(new_stream(), block, 4_KiB);
  give(block);
  for (CUstream stream : others | std::views::reverse) EXPECT_NE(take(4_KiB, stream), block);
}

TEST_F(Adoption, UnderPressureAStreamHasItsForeignBlocksBackWithoutAWait) {
  open(1_GiB);
  std::vector<std::pair<CUstream, void*>> owners(70);
  for (auto& [stream, block] : owners) block = take(12_MiB, stream = held_stream());
  queue_use(new_stream(), take(4_KiB), 4_KiB);
  for (const std::uint64_t bytes : {12_MiB, 12_MiB, 10_MiB, 10_MiB}) {
    for (auto& [stream, block] : owners) {
      queue_use(stream, block, 4_KiB);
      give(block, stream);
      ASSERT_NE(block = take(bytes, stream), nullptr);
    }
  }
  EXPECT_EQ(stats().live_bytes, owners.size() * 10_MiB + 4_KiB);
  EXPECT_EQ(stats().waits, 0);
}

TEST_F(Adoption, ALaneDoesNotPassWhileItsFreeMemoryIsInUse) {
  open(1_GiB);
  CUstream first = held_stream();
  CUstream second = held_stream();
  take(4_KiB, first);
  take(4_KiB, second);
  void* freed = take(4_KiB, first);
  void* recorded = take(4_KiB, second);
  queue_use(first, freed, 4_KiB);
  queue_use(second, recorded, 4_KiB);
  EXPECT_DONE(moorage_record_stream(recorded, new_stream()));
  give(freed);
  give(recorded);
  for (CUstream stream : crowd(100)) EXPECT_FALSE(is_busy(take(4_KiB, stream), 4_KiB));
  EXPECT_TRUE(is_busy(freed, 4_KiB) && is_busy(recorded, 4_KiB));
  EXPECT_EQ(take(4_KiB, first), freed);
}

TEST_F(Adoption, UnderPressureAStreamTakesAnyLaneWithRoom) {
  open(4_MiB);
  for (int task = 0; task < 20; ++task) {
    CUstream stream = held_stream();
    take(4_KiB, stream);
    void* scratch = take(4_KiB, stream);
    ASSERT_NE(scratch, nullptr);
    give(scratch);
  }
}

TEST_F(GuardedAdoption, StreamsThatTakeTurnsGetLanesOfTheirOwn) {
  open(2_GiB);
  const std::vector<CUstream> streams = crowd(32);
  const auto round = [&] {
    for (CUstream stream : streams) give(take(4_KiB, stream), stream);
  };
  for (int i = 0; i < 4; ++i) round();
  const std::uint64_t calls = moorage_sim_calls(nullptr);
  round();
  EXPECT_EQ(moorage_sim_calls(nullptr), calls);
}

}  // namespace moorage::testing
