#include "driver/kernels.hpp"

#include <gmock/gmock.h>

namespace moorage::testing {
namespace {

class SimulatedKernels : public DriverTest {
 protected:
  /// Launches a body whose one parameter is an address.
  static void run(moorage_sim_body body, CUstream stream, CUdeviceptr address) {
    void* function = nullptr;
    const std::size_t size = sizeof address;
    void* parameter = &address;
    ASSERT_OK(moorage_sim_kernel(body, &size, 1, &function));
    ASSERT_OK(cuLaunchKernel(static_cast<CUfunction>(function), 1, 1, 1, 1, 1, 1, 0, stream,
                             &parameter, nullptr));
  }

  static CUdeviceptr argument(const void* data) { return *static_cast<const CUdeviceptr*>(data); }

  static void set_to_one(const void* data) {
    if (void* flag = moorage_sim_write(argument(data), 1)) *static_cast<char*>(flag) = 1;
  }

  template <int kTimes>
  static void read_page(const void* data) {
    for (int time = 0; time < kTimes; ++time) moorage_sim_read(argument(data), page);
  }

  template <std::uint32_t kLimitMs>
  static void wait_for_flag(const void* data) {
    if (*static_cast<const char*>(moorage_sim_read(argument(data), 1)) == 0)
      moorage_sim_spin(kLimitMs);
  }

  float milliseconds_of(moorage_sim_body body, CUdeviceptr address) {
    std::array<CUevent, 2> events{};
    for (CUevent& event : events) EXPECT_OK(cu.cuEventCreate(&event, 0));
    EXPECT_OK(cu.cuEventRecord(events[0], nullptr));
    run(body, nullptr, address);
    EXPECT_OK(cu.cuEventRecord(events[1], nullptr));
    float milliseconds = 0;
    EXPECT_OK(cuEventElapsedTime(&milliseconds, events[0], events[1]));
    return milliseconds;
  }
};

TEST_F(SimulatedKernels, AddressesCountWhenTheKernelRuns) {
  const auto pages = create();
  const CUdeviceptr address = map(pages);
  CUstream stream = new_stream();
  moorage_sim_hold(stream);
  run(set_to_one, stream, address);
  ASSERT_OK(cu.cuMemUnmap(address, page));
  ASSERT_OK(cu.cuMemMap(address, page, 0, pages, 0));
  ASSERT_OK(allow(address, page));
  ASSERT_OK(cu.cuStreamSynchronize(stream));
  EXPECT_EQ(byte_at(address), 1);
  EXPECT_EQ(moorage_sim_violations(), 0U);
}

TEST_F(SimulatedKernels, AFaultLastsUntilTheContextIsReset) {
  const CUdeviceptr address = map(create());
  const CUmemAccessDesc read_only{{CU_MEM_LOCATION_TYPE_DEVICE, 0}, CU_MEM_ACCESS_FLAGS_PROT_READ};
  ASSERT_OK(cu.cuMemSetAccess(address, page, &read_only, 1));
  run(read_page<1>, nullptr, address);
  ASSERT_OK(cu.cuCtxSynchronize());
  run(set_to_one, nullptr, address);
  EXPECT_EQ(cu.cuCtxSynchronize(), CUDA_ERROR_ILLEGAL_ADDRESS);
  EXPECT_EQ(cu.cuStreamQuery(nullptr), CUDA_ERROR_ILLEGAL_ADDRESS);
  EXPECT_THAT(moorage_sim_last_violation(), ::testing::HasSubstr("could not write"));
  ASSERT_OK(cuDevicePrimaryCtxReset(0));
  ASSERT_OK(cu.cuDevicePrimaryCtxRetain(&context, 0));
  EXPECT_OK(cu.cuCtxSynchronize());
}

TEST_F(SimulatedKernels, AKernelWaitsForALaterOneOrForItsTimer) {
  const CUdeviceptr flag = allocate(2);
  CUstream waiter = new_stream();
  run(wait_for_flag<60'000>, waiter, flag);
  EXPECT_EQ(cu.cuStreamQuery(waiter), CUDA_ERROR_NOT_READY);
  run(set_to_one, new_stream(), flag);
  EXPECT_OK(cu.cuStreamQuery(waiter));
  run(wait_for_flag<10>, waiter, flag + 1);
  EXPECT_OK(cu.cuStreamSynchronize(waiter));
}

TEST_F(SimulatedKernels, HostPagesTakeTheLinksTime) {
  const CUdeviceptr far = map(create(page, properties(CU_MEM_LOCATION_TYPE_HOST_NUMA)));
  const float once = milliseconds_of(read_page<1>, far);
  EXPECT_NEAR(once, page / 40e6, 0.003);
  EXPECT_NEAR(milliseconds_of(read_page<10>, far) / once, 10, 0.5);
  EXPECT_LT(milliseconds_of(read_page<1>, map(create())), once / 10);
}

TEST_F(SimulatedKernels, TheHostCanBeFullOrRefuse) {
  const auto on_host = properties(CU_MEM_LOCATION_TYPE_HOST_NUMA);
  moorage_sim_set_host_capacity(page);
  auto pages = create(page, on_host);
  EXPECT_EQ(cu.cuMemCreate(&pages, page, &on_host, 0), CUDA_ERROR_OUT_OF_MEMORY);
  ASSERT_OK(cu.cuMemRelease(pages));
  moorage_sim_refuse_host_pages(CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cu.cuMemCreate(&pages, page, &on_host, 0), CUDA_ERROR_INVALID_VALUE);
  moorage_sim_refuse_host_pages(0);
  EXPECT_OK(cu.cuMemCreate(&pages, page, &on_host, 0));
}

}  // namespace
}  // namespace moorage::testing
