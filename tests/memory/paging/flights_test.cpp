// The pool goes on while another thread waits for a copy, or for host memory. A call that waited
// here for the paused one would never return, and the job's alarm would fail the test.

#include "memory/paging/job.hpp"

namespace moorage::testing {
namespace {

template <typename Action>
auto on_another_thread(Action action) {
  return std::async(std::launch::async, [action] {
    Job::enter();
    return action();
  });
}

/// Starts `action`, and returns once it has stopped in the driver's `function`.
template <typename Action>
auto pause_in(const char* function, Action action) {
  EXPECT_OK(moorage_sim_pause(function));
  auto result = on_another_thread(action);
  EXPECT_TRUE(Job::eventually([] { return moorage_sim_is_paused() != 0; }));
  return result;
}

template <typename Result>
bool is_waiting(const std::future<Result>& call) {
  return call.wait_for(std::chrono::milliseconds{50}) == std::future_status::timeout;
}

/// Only the driver knows this, and only while the address is mapped.
unsigned access_at(CUdeviceptr address) {
  unsigned flags = 0;
  EXPECT_OK(cuPointerGetAttribute(&flags, CU_POINTER_ATTRIBUTE_ACCESS_FLAGS, address));
  return flags;
}

/// It needs the pool's mutex.
std::size_t count_blocks(const Job& job) {
  std::size_t count = 0;
  const auto add = [](const moorage_block* /*block*/, void* sum) {
    ++*static_cast<std::size_t*>(sum);
  };
  EXPECT_DONE(moorage_visit_blocks(job.pool, add, &count));
  return count;
}

void expect_to_grow(const Job& job) {
  const std::uint64_t before = job.stats().held_bytes;
  void* block = nullptr;
  EXPECT_DONE(moorage_allocate(job.client, 16_MiB, nullptr, &block));
  EXPECT_GT(job.stats().held_bytes, before);
  EXPECT_EQ(access_at(address_of(block) + 15_MiB), CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE);
  EXPECT_DONE(moorage_free(block, nullptr));
}

TEST(BesideACopy, ThePoolGrowsAndOnlyAQuestionAboutThatPageWaits) {
  Job job{"device"};
  const std::vector arrays{job.array(2_MiB)};
  auto sleep = pause_in("cuMemcpyAsync", [&] { return moorage_pool_sleep(job.pool); });
  auto question = on_another_thread([&] { return access_at(arrays[0].cells.address); });
  EXPECT_TRUE(is_waiting(question));
  expect_to_grow(job);

  moorage_sim_resume();
  EXPECT_EQ(question.get(), CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE);
  EXPECT_EQ(sleep.get(), MOORAGE_OK);
  Job::verify(arrays);
}

TEST(BesideACopy, ARequestThatNeedsThatPagesRoomWaitsWithoutTheMutex) {
  Job job{"device", 2_MiB};
  const std::vector arrays{job.array(2_MiB)};
  auto sleep = pause_in("cuMemcpyAsync", [&] { return moorage_pool_sleep(job.pool); });
  auto request = on_another_thread([&] {
    void* block = nullptr;
    return moorage_allocate(job.client, 2_MiB, nullptr, &block);
  });
  EXPECT_TRUE(is_waiting(request));
  EXPECT_GT(count_blocks(job), 0U);

  moorage_sim_resume();
  EXPECT_EQ(request.get(), MOORAGE_OK);
  EXPECT_EQ(sleep.get(), MOORAGE_OK);
  Job::verify(arrays);
}

TEST(BesideACopy, APageThatIsFreedStaysUntilItHasLanded) {
  Job job{"device"};
  const Array array = job.array(2_MiB);
  auto sleep = pause_in("cuMemcpyAsync", [&] { return moorage_pool_sleep(job.pool); });
  Job::free(array);
  auto trim = on_another_thread([&] { return moorage_pool_trim(job.pool, 0); });
  EXPECT_TRUE(is_waiting(trim));
  EXPECT_GT(count_blocks(job), 0U);

  moorage_sim_resume();
  EXPECT_EQ(trim.get(), MOORAGE_OK);
  EXPECT_EQ(sleep.get(), MOORAGE_OK);
  EXPECT_DONE(moorage_pool_trim(job.pool, 0));
  EXPECT_EQ(moorage_sim_device_bytes(0) + moorage_sim_host_bytes(), 0U);
  Job::verify({});
}

TEST(BesideASplit, ThePoolGrows) {
  Job job{"overflow", 1_GiB};
  const std::vector arrays{job.array(3_MiB)};
  auto exported = pause_in("cuMemcpyAsync", [&] {
    moorage_ticket ticket;
    return moorage_export(reinterpret_cast<void*>(arrays[0].cells.address), &ticket);
  });
  expect_to_grow(job);

  moorage_sim_resume();
  EXPECT_EQ(exported.get(), MOORAGE_OK);
  Job::verify(arrays);
}

TEST(WhileHostPagesAreMade, ThePoolsMutexIsFree) {
  Job job{"overflow"};
  std::vector arrays{job.array(Job::kLimit)};
  auto request = pause_in("cuMemCreate", [&] { return job.array(8_MiB); });
  EXPECT_GT(count_blocks(job), 0U);

  moorage_sim_resume();
  arrays.push_back(request.get());
  EXPECT_GE(job.stats().host_bytes, 8_MiB);
  Job::verify(arrays);
}

}  // namespace
}  // namespace moorage::testing
