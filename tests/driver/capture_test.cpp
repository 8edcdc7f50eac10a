#include <thread>

#include "driver/fixture.hpp"

namespace moorage::testing {
namespace {

class Captures : public DriverTest {
 protected:
  void begin(CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL,
             unsigned flags = CU_STREAM_NON_BLOCKING) {
    stream = new_stream(flags);
    ASSERT_OK(cu.cuStreamBeginCapture(stream, mode));
  }

  CUresult end() { return cu.cuStreamEndCapture(stream, &graph); }

  CUstreamCaptureStatus status_of(CUstream which) {
    auto status = CU_STREAM_CAPTURE_STATUS_NONE;
    EXPECT_OK(cu.cuStreamIsCapturing(which, &status));
    return status;
  }

  CUresult try_allocation() {
    CUdeviceptr address = 0;
    return cu.cuMemAlloc(&address, 512);
  }

  CUresult try_allocation_on_another_thread() {
    return std::async(std::launch::async,
                      [&] {
                        EXPECT_OK(cu.cuCtxSetCurrent(context));
                        return try_allocation();
                      })
        .get();
  }

  CUstream stream = nullptr;
  CUgraph graph = nullptr;
};

TEST_F(Captures, CapturedWorkDoesNotRun) {
  const CUdeviceptr address = allocate(64);
  fill(address, 1);
  begin();
  EXPECT_EQ(status_of(stream), CU_STREAM_CAPTURE_STATUS_ACTIVE);
  EXPECT_OK(cu.cuMemsetD8Async(address, 2, 64, stream));
  ASSERT_OK(end());
  EXPECT_EQ(status_of(stream), CU_STREAM_CAPTURE_STATUS_NONE);
  EXPECT_OK(cu.cuCtxSynchronize());
  EXPECT_EQ(byte_at(address), 1);
  EXPECT_OK(cu.cuGraphDestroy(graph));
}

TEST_F(Captures, SynchronisingTheStreamBreaksIt) {
  begin(CU_STREAM_CAPTURE_MODE_RELAXED);
  EXPECT_EQ(cu.cuStreamSynchronize(stream), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  EXPECT_EQ(status_of(stream), CU_STREAM_CAPTURE_STATUS_INVALIDATED);
  EXPECT_EQ(end(), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  EXPECT_OK(cu.cuStreamSynchronize(stream));
}

TEST_F(Captures, SynchronisingTheContextBreaksIt) {
  begin(CU_STREAM_CAPTURE_MODE_RELAXED);
  EXPECT_EQ(cu.cuCtxSynchronize(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  EXPECT_EQ(end(), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

TEST_F(Captures, AskingForTheStreamsIdBreaksIt) {
  begin();
  unsigned long long id = 0;
  EXPECT_EQ(cu.cuStreamGetId(stream, &id), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  EXPECT_EQ(end(), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

TEST_F(Captures, AGlobalCaptureForbidsAllocationToEveryThread) {
  begin();
  EXPECT_EQ(try_allocation_on_another_thread(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  EXPECT_EQ(end(), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

TEST_F(Captures, AThreadLocalCaptureForbidsItToItsOwnThread) {
  begin(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  EXPECT_OK(try_allocation_on_another_thread());
  EXPECT_EQ(try_allocation(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  EXPECT_EQ(end(), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

TEST_F(Captures, ARelaxedThreadMayAllocateMapAndQuery) {
  CUevent earlier = new_event();
  ASSERT_OK(cu.cuEventRecord(earlier, nullptr));
  ASSERT_OK(cu.cuEventSynchronize(earlier));
  begin();
  auto mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  EXPECT_OK(cu.cuThreadExchangeStreamCaptureMode(&mode));
  EXPECT_EQ(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
  EXPECT_OK(try_allocation());
  EXPECT_NE(map(create()), 0U);
  EXPECT_OK(cu.cuEventQuery(earlier));
  EXPECT_OK(cu.cuThreadExchangeStreamCaptureMode(&mode));
  EXPECT_OK(end());
}

TEST_F(Captures, TheLegacyStreamIsUnusableWhileABlockingStreamCaptures) {
  EXPECT_NE(cu.cuStreamBeginCapture(CU_STREAM_LEGACY, CU_STREAM_CAPTURE_MODE_GLOBAL), CUDA_SUCCESS);
  begin(CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_DEFAULT);
  auto status = CU_STREAM_CAPTURE_STATUS_NONE;
  EXPECT_EQ(cu.cuStreamIsCapturing(nullptr, &status), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  EXPECT_OK(end());
}

TEST_F(Captures, AStreamThatWaitsForItJoinsAndMustBeJoinedBack) {
  const CUdeviceptr address = allocate(64);
  CUstream side = new_stream();
  CUevent event = new_event();
  for (const bool join_back : {true, false}) {
    begin();
    EXPECT_OK(cu.cuEventRecord(event, stream));
    EXPECT_OK(cu.cuStreamWaitEvent(side, event, 0));
    EXPECT_EQ(status_of(side), CU_STREAM_CAPTURE_STATUS_ACTIVE);
    EXPECT_OK(cu.cuMemsetD8Async(address, 1, 64, side));
    if (join_back) {
      EXPECT_OK(cu.cuEventRecord(event, side));
      EXPECT_OK(cu.cuStreamWaitEvent(stream, event, 0));
    }
    EXPECT_EQ(end(), join_back ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
  }
}

TEST_F(Captures, ItCannotWaitForWorkOutsideIt) {
  CUstream other = new_stream();
  CUevent event = new_event();
  Gate gate{other};
  ASSERT_OK(cu.cuEventRecord(event, other));
  begin();
  EXPECT_EQ(cu.cuStreamWaitEvent(stream, event, 0), CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
  EXPECT_EQ(end(), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  gate.open();
  EXPECT_OK(cu.cuStreamSynchronize(other));
}

TEST_F(Captures, AUserObjectLivesAsLongAsItsGraph) {
  if (cu.cuStreamGetCaptureInfo == nullptr) GTEST_SKIP() << "needs CUDA 12.3";
  begin();
  auto status = CU_STREAM_CAPTURE_STATUS_NONE;
  CUgraph growing = nullptr;
  EXPECT_OK(
      cu.cuStreamGetCaptureInfo(stream, &status, nullptr, &growing, nullptr, nullptr, nullptr));
  auto* promise = new std::promise<void>;
  const std::future<void> destroyed = promise->get_future();
  const auto destroy = [](void* data) {
    std::unique_ptr<std::promise<void>>(static_cast<std::promise<void>*>(data))->set_value();
  };
  CUuserObject object = nullptr;
  EXPECT_OK(cu.cuUserObjectCreate(&object, promise, destroy, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
  EXPECT_OK(cu.cuGraphRetainUserObject(growing, object, 1, CU_GRAPH_USER_OBJECT_MOVE));
  ASSERT_OK(end());
  EXPECT_EQ(graph, growing);
  EXPECT_EQ(destroyed.wait_for(std::chrono::milliseconds{10}), std::future_status::timeout);
  ASSERT_OK(cu.cuGraphDestroy(graph));
  EXPECT_EQ(destroyed.wait_for(std::chrono::seconds{20}), std::future_status::ready);
}

}  // namespace
}  // namespace moorage::testing
