#include <gmock/gmock.h>

#include <thread>

#include "driver/fixture.hpp"
#include "moorage/simulator.h"

namespace moorage::testing {
namespace {

using ::testing::HasSubstr;

class Controls : public DriverTest {
 protected:
  CUstream held_stream() {
    CUstream stream = new_stream();
    EXPECT_OK(moorage_sim_hold(stream));
    return stream;
  }

  /// Simulated device memory can be read in place, without waiting for any stream.
  static int peek(CUdeviceptr address) { return *reinterpret_cast<unsigned char*>(address); }
};

TEST_F(Controls, AHeldStreamRunsOneStepAtATime) {
  const CUdeviceptr address = allocate(64);
  CUstream stream = held_stream();
  for (unsigned char value = 1; value <= 3; ++value) {
    ASSERT_OK(cu.cuMemsetD8Async(address, value, 64, stream));
  }
  EXPECT_EQ(moorage_sim_pending(stream), 3U);
  EXPECT_EQ(peek(address), 0);
  moorage_sim_advance(stream, 2);
  EXPECT_EQ(peek(address), 2);
  moorage_sim_advance(stream, SIZE_MAX);
  ASSERT_OK(cu.cuMemsetD8Async(address, 4, 64, stream));
  EXPECT_EQ(peek(address), 3);
  moorage_sim_release(stream);
  EXPECT_EQ(peek(address), 4);
}

TEST_F(Controls, ASynchroniseRunsWhatItNeedsAndNoMore) {
  const CUdeviceptr address = allocate(64);
  CUstream producer = held_stream();
  CUstream consumer = held_stream();
  CUevent event = new_event();
  ASSERT_OK(cu.cuMemsetD8Async(address, 1, 64, producer));
  ASSERT_OK(cu.cuEventRecord(event, producer));
  ASSERT_OK(cu.cuMemsetD8Async(address, 2, 64, producer));
  ASSERT_OK(cu.cuStreamWaitEvent(consumer, event, 0));
  ASSERT_OK(cu.cuStreamSynchronize(consumer));
  EXPECT_EQ(peek(address), 1);
  EXPECT_EQ(moorage_sim_pending(producer), 1U);
}

TEST_F(Controls, UnmappingAPageInUseIsAViolation) {
  const CUdeviceptr address = map(create());
  CUstream stream = held_stream();
  ASSERT_OK(cu.cuMemsetD8Async(address + 100, 1, 10, stream));
  EXPECT_EQ(moorage_sim_range_busy(address, 100), 0);
  EXPECT_EQ(moorage_sim_range_busy(address, 101), 1);
  EXPECT_EQ(cu.cuMemUnmap(address, page), CUDA_ERROR_ILLEGAL_ADDRESS);
  EXPECT_EQ(moorage_sim_violations(), 1U);
  EXPECT_THAT(moorage_sim_last_violation(), HasSubstr("cuMemUnmap: work queued on stream"));
  ASSERT_OK(cu.cuStreamDestroy(stream));
  moorage_sim_release_all();
  EXPECT_OK(cu.cuMemUnmap(address, page));
}

TEST_F(Controls, AUnifiedCopyOfMemoryThatHasGoneIsAViolation) {
  const CUdeviceptr live = allocate(page);
  CUstream stream = new_stream();
  const CUdeviceptr gone = map(create());
  ASSERT_OK(cu.cuMemUnmap(gone, page));
  EXPECT_EQ(cu.cuMemcpyDtoDAsync(live, gone, 8, stream), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(moorage_sim_violations(), 0U);
  EXPECT_EQ(cu.cuMemcpyAsync(live, gone, 8, stream), CUDA_ERROR_ILLEGAL_ADDRESS);
  EXPECT_EQ(cu.cuMemcpyAsync(gone, live, 8, stream), CUDA_ERROR_ILLEGAL_ADDRESS);
  // No process maps anything this low.
  EXPECT_EQ(cu.cuMemcpyAsync(live, 512, 8, stream), CUDA_ERROR_ILLEGAL_ADDRESS);
  EXPECT_EQ(moorage_sim_violations(), 3U);
  EXPECT_THAT(moorage_sim_last_violation(), HasSubstr("for the host's, and crash"));
}

TEST_F(Controls, UsingADestroyedStreamIsAViolationUntilItsHandleReturns) {
  CUstream stream = new_stream();
  ASSERT_OK(cu.cuStreamDestroy(stream));
  EXPECT_EQ(cu.cuStreamQuery(stream), CUDA_ERROR_INVALID_HANDLE);
  EXPECT_STREQ(moorage_sim_last_violation(), "cuStreamQuery: the stream was destroyed");
  EXPECT_EQ(new_stream(), stream);
}

TEST_F(Controls, CallingCudaFromAHostFunctionIsAViolation) {
  CUresult result = CUDA_SUCCESS;
  const auto call = [](void* data) { *static_cast<CUresult*>(data) = cuda().cuCtxSynchronize(); };
  ASSERT_OK(cu.cuLaunchHostFunc(nullptr, call, &result));
  moorage_sim_settle();
  EXPECT_EQ(result, CUDA_ERROR_NOT_PERMITTED);
  EXPECT_EQ(moorage_sim_violations(), 1U);
}

TEST_F(Controls, TheNthCallFailsOnce) {
  EXPECT_EQ(moorage_sim_fail_nth("cuMemAloc", 1, CUDA_ERROR_UNKNOWN), CUDA_ERROR_NOT_FOUND);
  ASSERT_OK(moorage_sim_fail_nth("cuMemAlloc_v2", 2, CUDA_ERROR_OUT_OF_MEMORY));
  const std::uint64_t before = moorage_sim_calls(nullptr);
  CUdeviceptr address = 0;
  EXPECT_OK(cu.cuMemAlloc(&address, 512));
  EXPECT_EQ(cu.cuMemAlloc(&address, 512), CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_OK(cu.cuMemAlloc(&address, 512));
  EXPECT_EQ(moorage_sim_calls("cuMemAlloc"), 3U);
  EXPECT_EQ(moorage_sim_calls(nullptr) - before, 3U);
  EXPECT_EQ(moorage_sim_device_bytes(0), 1024U);
}

TEST_F(Controls, RandomFailuresFollowTheirSeed) {
  const auto outcomes = [&](std::uint64_t seed) {
    EXPECT_OK(moorage_sim_fail_randomly("cuMemMap, cuStreamQuery", 0.3, CUDA_ERROR_UNKNOWN, seed));
    std::vector<CUresult> results(200);
    for (CUresult& result : results) result = cu.cuStreamQuery(nullptr);
    return results;
  };
  const auto first = outcomes(1);
  EXPECT_NEAR(static_cast<double>(std::ranges::count(first, CUDA_ERROR_UNKNOWN)), 60, 25);
  EXPECT_EQ(outcomes(1), first);
  EXPECT_NE(outcomes(2), first);
  moorage_sim_clear_faults();
  for (int round = 0; round < 50; ++round) EXPECT_OK(cu.cuStreamQuery(nullptr));
}

TEST_F(Controls, CapacityIsExactAndPagesCountUntilUnmappedAndReleased) {
  ASSERT_OK(moorage_sim_set_capacity(0, page));
  const auto handle = create();
  const CUdeviceptr address = map(handle);
  CUdeviceptr more = 0;
  ASSERT_OK(cu.cuMemRelease(handle));
  EXPECT_EQ(cu.cuMemAlloc(&more, 1), CUDA_ERROR_OUT_OF_MEMORY);
  create(2 * page, properties(CU_MEM_LOCATION_TYPE_HOST_NUMA));
  EXPECT_EQ(moorage_sim_host_bytes(), 2 * page);
  ASSERT_OK(cu.cuMemUnmap(address, page));
  EXPECT_EQ(moorage_sim_device_bytes(0), 0U);
}

TEST_F(Controls, VirtualMemoryCanBeSwitchedOff) {
  moorage_sim_set_virtual_memory(0);
  CUdeviceptr address = 0;
  EXPECT_EQ(attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED), 0);
  EXPECT_EQ(cu.cuMemAddressReserve(&address, page, 0, 0, 0), CUDA_ERROR_NOT_SUPPORTED);
}

TEST_F(Controls, ThreadsCanShareTheDriver) {
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (unsigned char value = 1; value <= 4; ++value) {
    threads.emplace_back([&, value] {
      EXPECT_OK(cu.cuCtxSetCurrent(context));
      CUstream stream = held_stream();
      for (int round = 0; round < 50; ++round) {
        const CUdeviceptr address = allocate(64);
        EXPECT_OK(cu.cuLaunchHostFunc(stream, [](void*) {}, nullptr));
        EXPECT_OK(cu.cuMemsetD8Async(address, value, 64, stream));
        EXPECT_OK(cu.cuStreamSynchronize(stream));
        EXPECT_EQ(byte_at(address), value);
        EXPECT_OK(cu.cuMemFree(address));
      }
    });
  }
  threads.clear();
  EXPECT_EQ(moorage_sim_device_bytes(0), 0U);
}

}  // namespace
}  // namespace moorage::testing
