#include <random>
#include <set>
#include <thread>

#include "memory/pool_contract/fixture.hpp"

namespace moorage::testing {

INSTANTIATE_TEST_SUITE_P(Pool, EitherMemory,
                         ::testing::Values(MOORAGE_MEMORY_DEVICE, MOORAGE_MEMORY_PLAIN),
                         [](const auto& mode) { return mode.index == 0 ? "mapped" : "plain"; });

TEST_P(EitherMemory, BlocksAreAlignedAndKeepTheirData) {
  open(256_MiB, GetParam());
  const std::vector<std::uint64_t> sizes{1, 511, 513, 1_MiB, 2_MiB + 1, 37_MiB};
  std::vector<void*> blocks;
  for (const std::uint64_t size : sizes) {
    EXPECT_EQ(address_of(blocks.emplace_back(take(size))) % MOORAGE_ALIGNMENT, 0);
    mark(blocks.back(), size, static_cast<unsigned char>(blocks.size()));
  }
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    EXPECT_TRUE(is_marked(blocks[i], sizes[i], static_cast<int>(i + 1)));
  }
  EXPECT_EQ(take(0), nullptr);
  give(nullptr);
}

TEST_P(EitherMemory, OneLibraryReusesWhatAnotherFreed) {
  open(100_MiB, GetParam());
  void* first = take(60_MiB);
  give(first);
  EXPECT_EQ(take(60_MiB, nullptr, client_named("second")), first);
  EXPECT_EQ(stats().peak_held_bytes, 60_MiB);
}

TEST_P(EitherMemory, AShortageSaysWhoHoldsWhatAndLeavesThePoolUsable) {
  open(64_MiB, GetParam());
  take(32_MiB, nullptr, client_named("second"));
  take(16_MiB);
  EXPECT_TRUE(is_refused(32_MiB));
  EXPECT_THAT(moorage_last_error(), HasSubstr("could not allocate 32.00 MiB on cuda:0"));
  EXPECT_THAT(moorage_last_error(),
              HasSubstr("limit of 64.00 MiB: second 32.00 MiB, first 16.00 MiB"));
  EXPECT_TRUE(is_refused(SIZE_MAX));
  EXPECT_NE(take(1_MiB), nullptr);
  EXPECT_EQ(stats().failures, 2);
}

TEST_P(EitherMemory, TrimReturnsIdleMemoryButKeepsTheConfiguredSize) {
  options.size_bytes = 32_MiB;
  open(256_MiB, GetParam());
  EXPECT_EQ(stats().held_bytes, 0);
  void* small = take(1);
  EXPECT_EQ(stats().held_bytes, 32_MiB);
  give(take(128_MiB));
  give(small);
  EXPECT_DONE(moorage_pool_trim(pool, 0));
  EXPECT_EQ(stats().held_bytes, 32_MiB);
}

TEST_P(EitherMemory, StatisticsAreKeptPerLibraryAcrossStreams) {
  open(512_MiB, GetParam());
  moorage_client* second = client_named("second");
  CUstream stream = held_stream();
  give(take(64_MiB));
  take(48_MiB, stream);
  take(32_MiB, nullptr, second);
  give(take(48_MiB));
  EXPECT_EQ(stats_of("first").live_bytes, 48_MiB);
  EXPECT_EQ(stats_of("first").peak_bytes, 96_MiB);
  EXPECT_EQ(stats_of("first").allocations, 3);
  EXPECT_EQ(stats_of("second").peak_bytes, 32_MiB);
  EXPECT_EQ(stats().peak_bytes, 128_MiB);

  EXPECT_DONE(moorage_pool_reset_peaks(pool));
  give(take(1_MiB));
  EXPECT_EQ(stats().peak_bytes, 81_MiB);
}

TEST_P(EitherMemory, MisuseIsReportedAndHarmsNothing) {
  open(64_MiB, GetParam());
  char* block = static_cast<char*>(take(1_MiB));
  EXPECT_EQ(moorage_free(block + 512, nullptr), MOORAGE_INVALID_ARGUMENT);
  EXPECT_EQ(moorage_free(&options, nullptr), MOORAGE_INVALID_ARGUMENT);
  give(block);
  EXPECT_EQ(moorage_free(block, nullptr), MOORAGE_INVALID_ARGUMENT);
  EXPECT_THAT(moorage_last_error(), HasSubstr("freed already"));
  EXPECT_EQ(moorage_allocate(nullptr, 1, nullptr, nullptr), MOORAGE_INVALID_ARGUMENT);
  EXPECT_EQ(moorage_client_get(pool, "two words", &client), MOORAGE_INVALID_ARGUMENT);
  EXPECT_EQ(take(1_MiB), block);
}

TEST_P(EitherMemory, ThreadsFreeEachOthersBlocks) {
  open(512_MiB, GetParam());
  std::array<std::atomic<void*>, 16> mailboxes{};
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (unsigned seed = 0; seed < 4; ++seed) {
    threads.emplace_back([&, seed, stream = held_stream()] {
      std::mt19937 random{seed};
      for (int i = 0; i < 3000; ++i) {
        give(mailboxes[random() % mailboxes.size()].exchange(take(1 + random() % 4_MiB, stream)));
      }
    });
  }
  threads.clear();
  for (auto& mailbox : mailboxes) give(mailbox);
  EXPECT_DONE(moorage_pool_trim(pool, 0));
  EXPECT_EQ(stats().live_bytes, 0);
  EXPECT_EQ(stats().held_bytes, 0);
}

TEST_F(PoolTest, ScatteredIdlePagesAreMovedBeforeAnyFailure) {
  for (const std::uint64_t size : {32_MiB, 31_MiB + 12345}) {
    open(4_GiB);
    std::vector<void*> blocks;
    for (int i = 0; i < 128; ++i) mark(blocks.emplace_back(take(size)), size, 7);
    for (std::size_t i = 0; i < blocks.size(); i += 2) give(blocks[i]);
    mark(take(1536_MiB), 1536_MiB, 9);
    for (std::size_t i = 1; i < blocks.size(); i += 2) EXPECT_TRUE(is_marked(blocks[i], size, 7));
    EXPECT_GE(stats().remapped_bytes, 1_GiB);
    EXPECT_LE(stats().peak_held_bytes, 4_GiB);
  }
}

TEST_F(PoolTest, AmongVeryManyBlocksFreesStillCountAtOnce) {
  open(128_MiB);
  std::mt19937 random{3};
  std::vector<void*> blocks(40'000);
  for (void*& block : blocks) block = take(512);
  const std::uint64_t small = blocks.size() * 512;
  for (int step = 0; step < 20'000; ++step) {
    void*& victim = blocks[random() % blocks.size()];
    give(victim);
    victim = take(512);
  }
  EXPECT_EQ(std::set(blocks.begin(), blocks.end()).size(), blocks.size());
  EXPECT_EQ(stats().peak_bytes, small);

  for (CUstream stream : {CUstream{}, CUstream{}, held_stream()}) give(take(100_MiB, stream));
  give(take(1_MiB));
  EXPECT_EQ(stats().live_bytes, small);
  EXPECT_EQ(stats().peak_bytes, small + 100_MiB);

  EXPECT_DONE(moorage_record_stream(blocks.front(), MOORAGE_STREAM_ANY));
  for (void* block : blocks) give(block);
  EXPECT_EQ(stats().waiting_bytes, 512);
  EXPECT_NE(take(128_MiB), nullptr);
}

TEST_F(PoolTest, WithRoomToSpareNothingIsMoved) {
  open(1_GiB);
  void* hole = take(32_MiB);
  take(1);
  give(hole);
  take(64_MiB);
  EXPECT_EQ(stats().remapped_bytes, 0);
}

TEST_F(PoolTest, HeadroomIsLeftToOthers) {
  std::size_t free = 0;
  std::size_t total = 0;
  ASSERT_OK(cu.cuMemGetInfo(&free, &total));
  options.headroom_bytes = free - 256_MiB;
  open(1_GiB);
  EXPECT_NE(take(128_MiB), nullptr);
  EXPECT_TRUE(is_refused(256_MiB));
}

TEST_F(PoolTest, OverflowGoesToTheHostAndComesBack) {
  options.host_limit_bytes = 64_MiB;
  open(64_MiB, MOORAGE_MEMORY_OVERFLOW);
  void* near = take(48_MiB);
  ::testing::internal::CaptureStderr();
  void* mixed = take(48_MiB);
  void* far = take(16_MiB);
  const std::string notices = ::testing::internal::GetCapturedStderr();
  EXPECT_THAT(notices, HasSubstr("goes to host memory, up to 64.00 MiB"));
  EXPECT_EQ(std::ranges::count(notices, '\n'), 1);
  EXPECT_EQ(stats().held_bytes, 64_MiB);
  EXPECT_EQ(stats().host_bytes, 48_MiB);
  mark(mixed, 48_MiB, 5);
  EXPECT_TRUE(is_marked(mixed, 48_MiB, 5));
  EXPECT_TRUE(is_refused(32_MiB));
  EXPECT_THAT(moorage_last_error(), HasSubstr("--host-limit"));

  // With free memory of both kinds, the device's is used, so that the host's can all go back.
  give(near);
  give(mixed);
  give(far);
  take(16_MiB);
  take(48_MiB);
  EXPECT_DONE(moorage_pool_trim(pool, 0));
  EXPECT_EQ(stats().host_bytes, 0);
}

TEST_F(PoolTest, TryFreeDescribesWhatItFreesAndLeavesAllElseAlone) {
  open(64_MiB);
  void* plain = take(1000);
  void* shared = take(1_MiB);
  EXPECT_DONE(moorage_record_stream(shared, new_stream()));
  moorage_block block{};
  for (void* declined : {shared, static_cast<void*>(&block), static_cast<void*>(nullptr)}) {
    EXPECT_EQ(moorage_try_free(declined, &block, sizeof block), 0);
  }
  EXPECT_EQ(moorage_try_free(plain, nullptr, sizeof block), 0);
  EXPECT_EQ(moorage_try_free(plain, &block, sizeof block.pointer), 0);
  EXPECT_EQ(stats().live_bytes, 1_MiB + 1024);

  ASSERT_NE(moorage_try_free(plain, &block, sizeof block), 0);
  EXPECT_EQ(block.pointer, plain);
  EXPECT_EQ(block.bytes, 1024);
  EXPECT_EQ(block.requested_bytes, 1000);
  EXPECT_EQ(block.client, client);
  EXPECT_EQ(stats().live_bytes, 1_MiB);
  EXPECT_EQ(moorage_try_free(plain, &block, sizeof block), 0);
}

TEST_F(PoolTest, ATicketReachesTheSameBytesWhileTheBlockLives) {
  open(512_MiB);
  take(1000);
  void* block = take(150_MiB);  // More pages than fit in one message.
  moorage_ticket ticket;
  ASSERT_DONE(moorage_export(block, &ticket));
  void* view = nullptr;
  ASSERT_DONE(moorage_import(&ticket, 0, &view));
  mark(view, 150_MiB, 3);
  EXPECT_TRUE(is_marked(block, 150_MiB, 3));
  EXPECT_DONE(moorage_import_close(view));

  give(block);
  EXPECT_EQ(moorage_import(&ticket, 0, &view), MOORAGE_FAILED);
  ticket = {};
  EXPECT_EQ(moorage_import(&ticket, 0, &view), MOORAGE_INVALID_ARGUMENT);
}

}  // namespace moorage::testing
