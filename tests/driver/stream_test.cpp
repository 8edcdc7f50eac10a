#include <set>
#include <thread>

#include "driver/fixture.hpp"

namespace moorage::testing {
namespace {

class Streams : public DriverTest {
 protected:
  unsigned long long id_of(CUstream stream) {
    unsigned long long id = 0;
    EXPECT_OK(cu.cuStreamGetId(stream, &id));
    return id;
  }
};

TEST_F(Streams, IdsAreNeverUsedAgain) {
  std::set ids{id_of(CU_STREAM_LEGACY), id_of(CU_STREAM_PER_THREAD)};
  for (int round = 0; round < 8; ++round) {
    CUstream stream = new_stream();
    ids.insert(id_of(stream));
    EXPECT_OK(cu.cuStreamDestroy(stream));
  }
  EXPECT_EQ(ids.size(), 10U);
}

TEST_F(Streams, ThreadsShareTheLegacyStreamButNotTheirOwn) {
  const auto legacy = id_of(nullptr);
  const auto own = id_of(CU_STREAM_PER_THREAD);
  std::thread{[&] {
    EXPECT_OK(cu.cuCtxSetCurrent(context));
    EXPECT_EQ(id_of(CU_STREAM_LEGACY), legacy);
    EXPECT_NE(id_of(CU_STREAM_PER_THREAD), own);
  }}.join();
}

TEST_F(Streams, AnEventIsDoneWhenTheWorkBeforeItIs) {
  CUstream stream = new_stream();
  CUevent event = new_event();
  EXPECT_OK(cu.cuEventQuery(event));
  Gate gate{stream};
  ASSERT_OK(cu.cuEventRecord(event, stream));
  EXPECT_EQ(cu.cuEventQuery(event), CUDA_ERROR_NOT_READY);
  EXPECT_EQ(cu.cuStreamQuery(stream), CUDA_ERROR_NOT_READY);
  gate.open();
  EXPECT_OK(cu.cuEventSynchronize(event));
  EXPECT_OK(cu.cuEventQuery(event));
}

TEST_F(Streams, AWaitIsForTheRecordOfThatMoment) {
  CUstream producer = new_stream();
  CUstream consumer = new_stream();
  CUstream idle = new_stream();
  CUevent produced = new_event();
  CUevent consumed = new_event();
  Gate gate{producer};
  ASSERT_OK(cu.cuEventRecord(produced, producer));
  ASSERT_OK(cu.cuStreamWaitEvent(consumer, produced, 0));
  ASSERT_OK(cu.cuEventRecord(consumed, consumer));
  ASSERT_OK(cu.cuEventRecord(produced, idle));
  EXPECT_OK(cu.cuEventDestroy(produced));
  EXPECT_EQ(cu.cuEventQuery(consumed), CUDA_ERROR_NOT_READY);
  gate.open();
  EXPECT_OK(cu.cuStreamSynchronize(consumer));
}

TEST_F(Streams, TheLegacyStreamWaitsForBlockingStreams) {
  CUevent event = new_event();
  Gate gate{new_stream(CU_STREAM_DEFAULT)};
  ASSERT_OK(cu.cuEventRecord(event, nullptr));
  EXPECT_EQ(cu.cuEventQuery(event), CUDA_ERROR_NOT_READY);
  gate.open();
  EXPECT_OK(cu.cuEventSynchronize(event));
}

TEST_F(Streams, OnlyBlockingStreamsWaitForTheLegacyStream) {
  CUstream blocking = new_stream(CU_STREAM_DEFAULT);
  CUstream independent = new_stream();
  CUevent event = new_event();
  Gate gate{nullptr};
  EXPECT_OK(cu.cuStreamSynchronize(independent));
  ASSERT_OK(cu.cuEventRecord(event, blocking));
  EXPECT_EQ(cu.cuEventQuery(event), CUDA_ERROR_NOT_READY);
  gate.open();
  EXPECT_OK(cu.cuCtxSynchronize());
  EXPECT_OK(cu.cuEventQuery(event));
}

TEST_F(Streams, WorkOutlivesItsStream) {
  const CUdeviceptr address = allocate(64);
  fill(address, 1);
  CUstream stream = new_stream();
  Gate gate{stream};
  ASSERT_OK(cu.cuMemsetD8Async(address, 2, 64, stream));
  EXPECT_OK(cu.cuStreamDestroy(stream));
  gate.open();
  EXPECT_OK(cu.cuCtxSynchronize());
  EXPECT_EQ(byte_at(address), 2);
}

}  // namespace
}  // namespace moorage::testing
