// Kernels, copies and timing, and what moving a page relies on.

#include "driver/kernels.hpp"

namespace moorage::testing {
namespace {

class Kernels : public DriverTest {
 protected:
  CUdeviceptr table_of(CUdeviceptr address) {
    const CUdeviceptr table = allocate(8);
    EXPECT_OK(cu.cuMemcpyHtoD(table, &address, 8));
    EXPECT_OK(cu.cuCtxSynchronize());
    return table;
  }

  static CUmemAllocationProp on_host() { return properties(CU_MEM_LOCATION_TYPE_HOST_NUMA); }

  /// Moves the page at `address`, which is also mapped at `alias`, to the host.
  void move_to_host(CUdeviceptr address, CUdeviceptr alias) {
    const auto target = create(page, on_host());
    CUstream mover = new_stream();
    ASSERT_OK(cu.cuMemUnmap(address, page));
    ASSERT_OK(DRIVER(cuMemcpyDtoDAsync)(map(target), alias, page, mover));
    ASSERT_OK(cu.cuStreamSynchronize(mover));
    ASSERT_OK(cu.cuMemMap(address, page, 0, target, 0));
    ASSERT_OK(allow(address, page));
  }

  CUevent timed_event(CUstream stream) {
    CUevent event = nullptr;
    EXPECT_OK(cu.cuEventCreate(&event, CU_EVENT_DEFAULT));
    EXPECT_OK(cu.cuEventRecord(event, stream));
    return event;
  }
};

TEST_F(Kernels, EveryWayToLaunchPassesTheArguments) {
  const CUdeviceptr sum = allocate(64);
  fill(sum, 0);
  CUfunction function = add_through();
  CUstream stream = new_stream();
  AddThrough arguments{1, table_of(sum)};
  std::array<void*, 2> parameters{&arguments.amount, &arguments.table};
  std::size_t bytes = sizeof arguments;
  std::array<void*, 5> extra{CU_LAUNCH_PARAM_BUFFER_POINTER, &arguments,
                             CU_LAUNCH_PARAM_BUFFER_SIZE, &bytes, CU_LAUNCH_PARAM_END};
  const CUlaunchConfig config{1, 1, 1, 1, 1, 1, 0, stream, nullptr, 0};

  ASSERT_OK(launch(function, stream, arguments));
  arguments.amount = 2;
  ASSERT_OK(DRIVER(cuLaunchKernel)(function, 1, 1, 1, 1, 1, 1, 0, stream, nullptr, extra.data()));
  arguments.amount = 4;
  ASSERT_OK(DRIVER(cuLaunchKernelEx)(&config, function, parameters.data(), nullptr));
  arguments.amount = 8;
  ASSERT_OK(
      DRIVER(cuLaunchCooperativeKernel)(function, 1, 1, 1, 1, 1, 1, 0, stream, parameters.data()));
  arguments.amount = 16;
  ASSERT_OK(driver_function<decltype(cuLaunchKernel)>("cuLaunchKernel_ptsz")(
      function, 1, 1, 1, 1, 1, 1, 0, nullptr, parameters.data(), nullptr));
  ASSERT_OK(cu.cuCtxSynchronize());
  EXPECT_EQ(byte_at(sum), 31);
}

TEST_F(Kernels, ParametersAreDescribedUpToTheLast) {
  CUfunction function = add_through();
  std::size_t offset = 0;
  std::size_t bytes = 0;
  ASSERT_OK(DRIVER(cuFuncGetParamInfo)(function, 1, &offset, &bytes));
  EXPECT_EQ(offset, 8U);
  EXPECT_EQ(bytes, 8U);
  EXPECT_EQ(DRIVER(cuFuncGetParamInfo)(function, 2, &offset, &bytes), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(Kernels, AGraphFollowsItsAddressesToOtherPages) {
  const auto first = create();
  const CUdeviceptr sum = map(first);
  const CUdeviceptr alias = map(first);
  const AddThrough arguments{3, table_of(sum)};
  fill(sum, 0);
  CUfunction function = add_through();
  CUstream stream = new_stream();
  CUgraph graph = nullptr;
  CUgraphExec instance = nullptr;
  ASSERT_OK(cu.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  ASSERT_OK(launch(function, stream, arguments));
  ASSERT_OK(DRIVER(cuMemcpyDtoDAsync)(sum + 8, sum, 4, stream));
  ASSERT_OK(cu.cuStreamEndCapture(stream, &graph));
  ASSERT_OK(DRIVER(cuGraphInstantiateWithFlags)(&instance, graph, 0));
  ASSERT_OK(DRIVER(cuGraphLaunch)(instance, stream));
  ASSERT_OK(cu.cuStreamSynchronize(stream));

  move_to_host(sum, alias);
  ASSERT_OK(DRIVER(cuGraphLaunch)(instance, stream));
  ASSERT_OK(cu.cuStreamSynchronize(stream));
  EXPECT_EQ(byte_at(sum), 6);
  EXPECT_EQ(byte_at(sum + 8), 6);
  EXPECT_EQ(byte_at(alias), 3);
}

TEST_F(Kernels, ACopyReplacesEveryByteOfItsTarget) {
  const CUdeviceptr source = map(create());
  const CUdeviceptr target = map(create(page, on_host()));
  fill(source + page / 2, 7);
  fill(target, 9, page);
  const int unwritten = byte_at(source + page - 1);
  ASSERT_OK(DRIVER(cuMemcpyAsync)(target, source, page, nullptr));
  EXPECT_EQ(byte_at(target + page / 2 + 63), 7);
  EXPECT_EQ(byte_at(target + page - 1), unwritten);
}

TEST_F(Kernels, PageableMemoryIsFinishedWithWhenACopyReturns) {
  const CUdeviceptr address = allocate(64);
  CUstream stream = new_stream();
  int value = 5;
  ASSERT_OK(DRIVER(cuMemcpyHtoDAsync)(address, &value, sizeof value, stream));
  value = 0;
  ASSERT_OK(DRIVER(cuMemcpyDtoHAsync)(&value, address, sizeof value, stream));
  EXPECT_EQ(value, 5);
}

TEST_F(Kernels, OnlyFinishedTimedEventsHaveATime) {
  CUstream stream = new_stream();
  const CUdeviceptr address = allocate(page);
  CUevent untimed = new_event();
  ASSERT_OK(cu.cuEventRecord(untimed, stream));
  CUevent start = timed_event(stream);
  Gate gate{stream};
  ASSERT_OK(cu.cuMemsetD8Async(address, 1, page, stream));
  CUevent end = timed_event(stream);
  float milliseconds = 0;
  EXPECT_EQ(DRIVER(cuEventElapsedTime)(&milliseconds, start, end), CUDA_ERROR_NOT_READY);
  gate.open();
  ASSERT_OK(cu.cuStreamSynchronize(stream));
  ASSERT_OK(DRIVER(cuEventElapsedTime)(&milliseconds, start, end));
  EXPECT_GT(milliseconds, 0);
  EXPECT_EQ(DRIVER(cuEventElapsedTime)(&milliseconds, untimed, end), CUDA_ERROR_INVALID_HANDLE);
}

}  // namespace
}  // namespace moorage::testing
