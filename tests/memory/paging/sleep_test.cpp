// Sleep moves every page, and so shows which of them are taken to be unchanged.

#include "memory/paging/job.hpp"

namespace moorage::testing {
namespace {

class CleanPages : public ::testing::Test {
 protected:
  void SetUp() override {
    for (int count = 0; count < 4; ++count) arrays.push_back(job.array(8_MiB));
  }
  void TearDown() override { Job::verify(arrays); }

  /// The bytes that a sleep copies. The pool is awake again afterwards.
  std::uint64_t nap() {
    const std::uint64_t before = job.stats().paged_out_bytes;
    EXPECT_DONE(moorage_pool_sleep(job.pool));
    EXPECT_EQ(moorage_sim_device_bytes(0), 0U);
    EXPECT_DONE(moorage_pool_wake(job.pool));
    return job.stats().paged_out_bytes - before;
  }

  Job job{"device"};
  std::vector<Array> arrays;
};

TEST_F(CleanPages, AreNotWrittenBack) {
  EXPECT_GE(nap(), 30_MiB);
  EXPECT_EQ(nap(), 0U);
  EXPECT_EQ(nap(), 0U);
}

TEST_F(CleanPages, EndWithAnyWork) {
  const std::uint64_t all = nap();
  ASSERT_OK(cuMemsetD8Async(arrays[1].cells.at(3), 0, 8, nullptr));
  arrays[1].model[3] = 0;
  EXPECT_EQ(nap(), all);

  // By now the pager has stopped watching.
  std::this_thread::sleep_for(std::chrono::milliseconds{200});
  std::async(std::launch::async, [this] {
    Job::enter();
    arrays[2].stir(CU_STREAM_PER_THREAD);
  }).get();
  EXPECT_EQ(nap(), all);
}

TEST_F(CleanPages, EndWithAPinSinceOthersWriteUnseen) {
  const std::uint64_t all = nap();
  void* block = nullptr;
  moorage_ticket ticket;
  ASSERT_DONE(moorage_allocate(job.client, 2_MiB, nullptr, &block));
  ASSERT_DONE(moorage_export(block, &ticket));
  ASSERT_DONE(moorage_free(block, nullptr));
  EXPECT_EQ(nap(), all);
}

TEST_F(CleanPages, EndWithTheWorkThatWakesThem) {
  const std::uint64_t all = nap();
  ASSERT_DONE(moorage_pool_sleep(job.pool));
  arrays[0].stir();
  EXPECT_EQ(nap(), all);
}

}  // namespace
}  // namespace moorage::testing
