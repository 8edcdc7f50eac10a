// Loans between processes. Sizes are in MiB, on a GPU of 32.
#include "memory/sharing/own_card.hpp"
#include "memory/sharing/program.hpp"

namespace moorage::testing {
namespace {

using namespace std::chrono_literals;

void take_silence_for_a_stop(Program& asker, bool does = true) {
  asker([does](Tenant&) { peers::timeouts.silence = does ? 150ms : 100s; });
}

/// Memory outside any pool, as a program without moorage or a library's own call takes it.
bool take_from_driver(Program& program, std::uint64_t mib) {
  return program([mib](Tenant&) {
           CUdeviceptr address = 0;
           return cuMemAlloc(&address, mib * 1_MiB) == CUDA_SUCCESS;
         }) != 0;
}

/// The lender has 8 in use and 24 of cache, of which the borrower takes 20 for live data.
class WithALoan : public SharedGpu {
 protected:
  void lend(std::uint64_t host_mib = 256) {
    lender = start("device", host_mib);
    borrower = start("device", host_mib);
    ASSERT_TRUE(lender->take(8) && lender->cache(24) && borrower->take(20));
    EXPECT_GE(lender->mib(kLent), 20U);
    EXPECT_EQ(borrower->mib(kBorrowed), 20U);
  }

  std::unique_ptr<Program> lender;
  std::unique_ptr<Program> borrower;
};

TEST_F(WithALoan, ARecallMovesTheBorrowersPagesEvenIfTheHostHasJustEnoughRoom) {
  lend(22);
  ASSERT_TRUE(lender->take(24));
  EXPECT_EQ(lender->mib(&moorage_stats::host_bytes), 0U);
  EXPECT_EQ(borrower->on_host(), 20U);
  EXPECT_EQ(lender->mib(kLent) + borrower->mib(kBorrowed), 0U);
  EXPECT_EQ(lender->check() + borrower->check(), 52U);
}

TEST_F(WithALoan, ABorrowerRunsOnWithAsMuchAsItHadAndNoMore) {
  lend();
  (*borrower)([](Tenant& it) { it.free(); });
  ASSERT_TRUE(lender->take(24));
  EXPECT_EQ(borrower->mib(&moorage_stats::paged_out_bytes), 0U);
  EXPECT_TRUE(borrower->take(20));
  EXPECT_FALSE(borrower->take(4));
  EXPECT_EQ(lender->check() + borrower->check(), 52U);
}

TEST_F(WithALoan, ALenderUsesTheHostWhileItsBorrowerIsStopped) {
  lend();
  borrower->stop();
  take_silence_for_a_stop(*lender);
  ASSERT_TRUE(lender->take(24));
  EXPECT_GE(lender->on_host(), 20U);
  EXPECT_FALSE(lender->take(4)) << "that is more than it had";
  take_silence_for_a_stop(*lender, false);
  borrower->resume();
  EXPECT_TRUE(eventually([&] { return lender->on_host() == 0; }));
  EXPECT_EQ(lender->check() + borrower->check(), 52U);
}

TEST_F(SharedGpu, ALenderThatGrowsBesideItsHostPagesKeepsItsClaimToThem) {
  const auto lender = start();
  const auto borrower = start();
  const auto stranger = start();
  ASSERT_TRUE(take_from_driver(*stranger, 12) && lender->cache(20) && borrower->take(20));
  borrower->stop();
  take_silence_for_a_stop(*lender);
  ASSERT_TRUE(lender->take(20));
  // Its own work must not bring the pages home first.
  (*lender)([](Tenant&) {
    Tenant::pool().exports().pin(
        pool::region_at(Tenant::pool().live_ranges().front().extent.start));
  });
  stranger->kill();
  ASSERT_TRUE(lender->take(12));
  EXPECT_EQ((*lender)([](Tenant&) {
              return Tenant::pool().budget().taken(pages::Store::device) +
                     peers::own_card(0).loans().promised();
            }),
            32_MiB);
}

TEST_F(SharedGpu, ALenderThatGrowsWhileItLendsKeepsItsClaimToItsNewPeak) {
  const auto lender = start();
  const auto borrower = start();
  const auto stranger = start();
  static constexpr auto kUseAndFree = [](std::uint64_t mib) {
    pool::Pool& pool = Tenant::pool();
    const auto block = pool.allocate(pool.client("tenant"), mib * 1_MiB, nullptr, {}).address;
    moorage_sim_use(nullptr, block, mib * 1_MiB, nullptr);
    pool::Pool::free(block, nullptr);
  };
  ASSERT_TRUE(take_from_driver(*stranger, 24));
  (*lender)([](Tenant&) { moorage_sim_hold(nullptr), kUseAndFree(8); });
  // The lender sets host memory aside for the loan, and then waits for its work.
  borrower->begin([](Tenant& it) { return it.take(4); });
  const auto promised = [](Tenant&) { return peers::own_card(0).loans().promised() / 1_MiB; };
  ASSERT_TRUE(eventually([&] { return (*lender)(promised) > 0; }));
  stranger->kill();
  (*lender)([](Tenant&) { kUseAndFree(16), moorage_sim_release_all(); });
  static_cast<void>(borrower->answer());
  EXPECT_GE((*lender)([](Tenant&) {
              return Tenant::pool().budget().taken(pages::Store::device) +
                     peers::own_card(0).loans().promised();
            }),
            lender->mib(&moorage_stats::peak_held_bytes) * 1_MiB);
}

TEST_F(WithALoan, ALenderUsesTheHostIfItsBorrowersPagesCannotMove) {
  lend();
  (*borrower)([](Tenant&) {
    const auto block = Tenant::pool().live_ranges().front().extent.start;
    Tenant::pool().exports().pin(pool::region_at(block));
  });
  ASSERT_TRUE(lender->take(24));
  EXPECT_EQ(borrower->on_host(), 0U);
  EXPECT_EQ(lender->check() + borrower->check(), 52U);
}

TEST_F(WithALoan, LivePagesMakeWayForWhatCannotBeOnTheHost) {
  lend();
  borrower->stop();
  take_silence_for_a_stop(*lender);
  ASSERT_TRUE(take_from_driver(*lender, 10));
  EXPECT_GT(lender->on_host(), 0U);
  EXPECT_EQ(lender->check(), 8U);
}

TEST_F(WithALoan, NobodyElseGetsTheHostMemoryThatIsSetAside) {
  const auto sleeper = start("device", 24);
  lend(24);
  ASSERT_TRUE(sleeps(*sleeper) && sleeper->take(2));
  (*sleeper)([](Tenant&) { peers::allow_overflow(Tenant::pool()); });
  EXPECT_FALSE(sleeper->take(8));
  borrower->stop();
  sleeper->stop();
  take_silence_for_a_stop(*lender);
  EXPECT_TRUE(lender->take(24));
}

TEST_F(WithALoan, ALenderTakesItsMemoryBackFromAKilledBorrower) {
  lend();
  borrower->kill();
  EXPECT_TRUE(eventually([&] { return lender->mib(kHeld) == 32; }));
  EXPECT_EQ(lender->mib(kLent), 0U);
  ASSERT_TRUE(start()->take(2));
  EXPECT_GE(lender->mib(kHeld), 28U) << "the next loan takes only what it needs";
}

TEST_F(WithALoan, ABorrowerOwesNothingToAKilledLenderOrToOneThatTrims) {
  lend();
  (*lender)([](Tenant&) { peers::trim_pool(Tenant::pool()); });
  EXPECT_TRUE(eventually([&] { return borrower->mib(kBorrowed) == 0; }));
  ASSERT_TRUE(lender->cache(4) && borrower->take(4));
  EXPECT_EQ(borrower->mib(kBorrowed), 4U);
  lender->kill();
  EXPECT_TRUE(eventually([&] { return borrower->mib(kBorrowed) == 0; }));
}

TEST_F(WithALoan, ALenderOutlivesAStrangerWhoTakesTheRoom) {
  const auto stranger = start();
  lend();
  lender->stop();
  borrower->kill();
  ASSERT_TRUE(take_from_driver(*stranger, 20));
  lender->resume();
  ASSERT_TRUE(lender->take(24));
  stranger->kill();
  EXPECT_TRUE(eventually([&] { return lender->on_host() == 0; }));
  EXPECT_EQ(lender->check(), 32U);
}

TEST_F(WithALoan, ABorrowerThatEmptiesItsCacheAndFillsItAgainStillOwes) {
  lend();
  (*borrower)([](Tenant& it) { it.free(), peers::trim_pool(Tenant::pool()), it.take(20); });
  ASSERT_TRUE(lender->take(24));
  EXPECT_EQ(lender->on_host(), 0U);
}

TEST_F(WithALoan, ARecallIsPassedOnToWhoeverHasTheMemoryNow) {
  const auto third = start();
  lend();
  (*borrower)([](Tenant& it) { it.free(); });
  ASSERT_TRUE(borrower->cache(22)) << "with the page that it was lent to spare";
  ASSERT_TRUE(third->take(24));
  ASSERT_TRUE(lender->take(24));
  EXPECT_EQ(lender->on_host(), 0U);
  EXPECT_EQ(third->on_host(), 24U);
  EXPECT_TRUE(borrower->take(20));
  EXPECT_EQ(lender->check() + borrower->check() + third->check(), 76U);
}

TEST_F(SharedGpu, NoLoanIsMadeThatEitherSideCouldNotPutOnTheHost) {
  for (const auto& [lenders, borrowers] : {std::pair{256U, 16U}, std::pair{16U, 256U}}) {
    const auto lender = start("device", lenders);
    const auto borrower = start("device", borrowers);
    ASSERT_TRUE(lender->cache(32));
    EXPECT_FALSE(borrower->take(20));
    EXPECT_TRUE(borrower->take(12));
  }
}

}  // namespace
}  // namespace moorage::testing
