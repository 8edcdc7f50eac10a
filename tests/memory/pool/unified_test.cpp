// Managed and system memory, on simulated machines with no addressing mode, with HMM and with ATS.
#include <cstdlib>

#include "memory/pool/fixture.hpp"

namespace moorage::testing {

class Unified : public PoolTest {
 protected:
  /// Offset from `base`, size, advice (zero for a prefetch), and where to.
  using Hint = std::tuple<std::uint64_t, std::uint64_t, int, int>;
  static constexpr int kPrefer = CU_MEM_ADVISE_SET_PREFERRED_LOCATION;
  static constexpr int kAccess = CU_MEM_ADVISE_SET_ACCESSED_BY;
  static constexpr int kGpu = CU_MEM_LOCATION_TYPE_DEVICE;
  static constexpr int kHost = CU_MEM_LOCATION_TYPE_HOST;

  void SetUp() override {}

  /// A 256 MiB card, with 64 MiB of headroom and as much as 256 MiB of host memory.
  void start(const char* machine, moorage_memory memory) {
    setenv("MOORAGE_SIMULATE", machine, 1);
    DriverTest::SetUp();
    ASSERT_EQ(moorage_sim_set_capacity(0, 256_MiB), 0);
    options.headroom_bytes = 64_MiB;
    options.host_limit_bytes = 256_MiB;
    open(MOORAGE_DEFAULT, memory);
  }

  /// The hints given since the last call.
  std::vector<Hint> hints(void* base) {
    std::vector<moorage_sim_hint> all(moorage_sim_hints(nullptr, 0));
    moorage_sim_hints(all.data(), all.size());
    std::vector<Hint> fresh;
    for (; seen < all.size(); ++seen) {
      const moorage_sim_hint& hint = all[seen];
      fresh.emplace_back(hint.address - address_of(base), hint.bytes, hint.advice,
                         hint.location_type);
    }
    return fresh;
  }

  std::size_t seen = 0;
};

class ManagedOn : public Unified, public ::testing::WithParamInterface<const char*> {};
INSTANTIATE_TEST_SUITE_P(Pool, ManagedOn, ::testing::Values("dgx-1", "azure-nd-h100-v5"));

TEST_P(ManagedOn, PrefetchesWhatFitsAndKeepsTheRestOnTheHost) {
  start(GetParam(), MOORAGE_MEMORY_MANAGED);
  void* block = take(320_MiB);
  EXPECT_EQ(hints(block), (std::vector<Hint>{{0, 192_MiB, kPrefer, kGpu},
                                             {192_MiB, 128_MiB, kPrefer, kHost},
                                             {192_MiB, 128_MiB, kAccess, kGpu},
                                             {0, 192_MiB, 0, kGpu}}));
  mark(block, 320_MiB, 2);
  EXPECT_TRUE(is_marked(block, 320_MiB, 2));
  EXPECT_TRUE(is_refused(130_MiB));
  give(block);
  EXPECT_DONE(moorage_pool_trim(pool, 0));
  EXPECT_EQ(stats().held_bytes + stats().host_bytes, 0);
}

TEST_F(Unified, SystemMemoryCountsPagesThatArePromisedButUntouched) {
  start("azure-nd-h100-v5", MOORAGE_MEMORY_SYSTEM);
  void* first = take(128_MiB);
  EXPECT_EQ(hints(first), (std::vector<Hint>{{0, 128_MiB, kPrefer, kGpu}}));
  EXPECT_EQ(hints(take(128_MiB)), (std::vector<Hint>{{0, 64_MiB, kPrefer, kGpu},
                                                     {64_MiB, 64_MiB, kPrefer, kHost},
                                                     {64_MiB, 64_MiB, kAccess, kGpu}}));
  void* third = take(128_MiB);
  EXPECT_EQ(hints(third),
            (std::vector<Hint>{{0, 128_MiB, kPrefer, kHost}, {0, 128_MiB, kAccess, kGpu}}));
  EXPECT_EQ(stats().held_bytes, 192_MiB);
  mark(third, 128_MiB, 6);
  EXPECT_EQ(*static_cast<char*>(third), 6);

  give(third);
  give(first);
  EXPECT_EQ(take(128_MiB), first);
}

TEST_F(Unified, AGpuThatSharesTheHostsMemoryIsNotBudgetedTwice) {
  for (const auto memory :
       {MOORAGE_MEMORY_SYSTEM, MOORAGE_MEMORY_MANAGED, MOORAGE_MEMORY_OVERFLOW}) {
    start("dgx-spark-gb10", memory);
    EXPECT_NE(take(192_MiB), nullptr);
    EXPECT_TRUE(is_refused(2_MiB));
  }
}

TEST_F(Unified, SystemMemoryIsRefusedWithoutHmmOrAts) {
  start("dgx-1", MOORAGE_MEMORY_SYSTEM);
  void* block = nullptr;
  EXPECT_EQ(moorage_allocate(client, 1, nullptr, &block), MOORAGE_INVALID_ARGUMENT);
  EXPECT_THAT(moorage_last_error(), HasSubstr("needs HMM or ATS"));
}

TEST_F(Unified, OverflowLeavesTheHeadroomFree) {
  start("dgx-1", MOORAGE_MEMORY_OVERFLOW);
  take(320_MiB);
  EXPECT_NE(allocate(64_MiB), 0);
}

TEST_F(Unified, MemoryThatOthersHaveFreedIsUsedBeforeTheHosts) {
  start("dgx-1", MOORAGE_MEMORY_MANAGED);
  CUdeviceptr others = 0;
  ASSERT_OK(cu.cuMemAlloc(&others, 160_MiB));
  take(1_MiB);
  ASSERT_OK(cu.cuMemFree(others));
  take(128_MiB);
  EXPECT_EQ(stats().host_bytes, 0);
}

}  // namespace moorage::testing
