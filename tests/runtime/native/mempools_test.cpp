// The driver's pools for stream-ordered memory, and their figures.
#include "runtime/native/fixture.hpp"

namespace moorage::testing {

class Mempools : public Native {
 protected:
  CUmemoryPool create(CUmemAllocationHandleType handles = CU_MEM_HANDLE_TYPE_NONE) {
    const CUmemPoolProps properties{.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                    .handleTypes = handles,
                                    .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    CUmemoryPool mempool = nullptr;
    EXPECT_OK(cu.cuMemPoolCreate(&mempool, &properties));
    return mempool;
  }

  static CUdeviceptr allocate_from(CUmemoryPool mempool, std::uint64_t bytes) {
    CUdeviceptr address = 0;
    EXPECT_OK(DRIVER(cuMemAllocFromPoolAsync)(&address, bytes, mempool, nullptr));
    return address;
  }

  std::uint64_t figure(CUmemoryPool mempool, CUmemPool_attribute which) {
    cuuint64_t bytes = 7;
    EXPECT_OK(cu.cuMemPoolGetAttribute(mempool, which, &bytes));
    return bytes;
  }

  void set(CUmemoryPool mempool, CUmemPool_attribute which, cuuint64_t bytes) {
    EXPECT_OK(cu.cuMemPoolSetAttribute(mempool, which, &bytes));
  }
};
using ServedMempools = Mempools;

TEST_F(Mempools, EachCountsItsOwnBlocks) {
  CUmemoryPool mempool = create();
  CUmemoryPool other = create();
  const CUdeviceptr small = allocate_from(mempool, 1001);
  const CUdeviceptr large = allocate_from(mempool, 50'000'001);
  EXPECT_EQ(figure(mempool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT), 50'001'002);
  EXPECT_EQ(figure(mempool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), 64_MiB);
  EXPECT_EQ(figure(other, CU_MEMPOOL_ATTR_USED_MEM_HIGH), 0);

  EXPECT_OK(free_on(nullptr, large));
  EXPECT_OK(cu.cuStreamSynchronize(nullptr));
  EXPECT_EQ(figure(mempool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT), 1001);
  EXPECT_EQ(figure(mempool, CU_MEMPOOL_ATTR_USED_MEM_HIGH), 50'001'002);
  EXPECT_EQ(figure(mempool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), 32_MiB);
  EXPECT_EQ(figure(mempool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH), 64_MiB);
  set(mempool, CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0);
  EXPECT_LE(figure(mempool, CU_MEMPOOL_ATTR_USED_MEM_HIGH), 1001);

  // A block outlives its mempool.
  EXPECT_OK(cu.cuMemPoolDestroy(mempool));
  fill(small, 1);
  EXPECT_OK(free_on(nullptr, small));
  EXPECT_OK(cu.cuMemPoolDestroy(other));
}

TEST_F(Mempools, TheDevicesCurrentOneServesTheCallThatNamesNone) {
  EXPECT_OK(free_on(nullptr, allocate_on(nullptr, 1000)));
  CUmemoryPool mempool = create();
  ASSERT_OK(DRIVER(cuDeviceSetMemPool)(0, mempool));
  EXPECT_OK(free_on(nullptr, allocate_on(nullptr, 1000)));
  EXPECT_EQ(figure(mempool, CU_MEMPOOL_ATTR_USED_MEM_HIGH), 1000);
  EXPECT_OK(cu.cuMemPoolDestroy(mempool));
  EXPECT_OK(free_on(nullptr, allocate_on(nullptr, 1000)));
}

TEST_F(ServedMempools, WhatAThresholdKeepsATrimReturns) {
  CUmemoryPool mempool = create();
  set(mempool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, UINT64_MAX);
  EXPECT_OK(free_on(nullptr, allocate_from(mempool, 256_MiB)));
  EXPECT_OK(cu.cuStreamSynchronize(nullptr));
  EXPECT_EQ(figure(mempool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), 256_MiB);
  const std::uint64_t held = stats().held_bytes;
  EXPECT_OK(cu.cuMemPoolTrimTo(mempool, 0));
  EXPECT_EQ(figure(mempool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), 0);
  EXPECT_EQ(stats().held_bytes, held - 256_MiB);
  EXPECT_OK(cu.cuMemPoolDestroy(mempool));
}

TEST_F(ServedMempools, WhatOneHasReservedIsNotAlsoFree) {
  CUmemoryPool mempool = create();
  set(mempool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, UINT64_MAX);
  const std::uint64_t at_first = free_bytes();
  EXPECT_OK(free_on(nullptr, allocate_from(mempool, 256_MiB)));
  EXPECT_OK(cu.cuStreamSynchronize(nullptr));
  EXPECT_EQ(free_bytes() + figure(mempool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), at_first);
  EXPECT_OK(cu.cuMemPoolDestroy(mempool));
}

TEST_F(ServedMempools, ATrimBesideQueuedWorkTakesEffectAfterIt) {
  CUmemoryPool mempool = create();
  set(mempool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, UINT64_MAX);
  CUstream stream = new_stream();
  const CUdeviceptr block = allocate_from(mempool, 256_MiB);
  Gate gate{stream};
  EXPECT_OK(free_on(nullptr, block));
  EXPECT_OK(cu.cuMemPoolTrimTo(mempool, 0));
  gate.open();
  EXPECT_TRUE(comes_to_hold_at_most(64_MiB));
  EXPECT_OK(cu.cuMemPoolDestroy(mempool));
}

TEST_F(ServedMempools, OneThatOtherProcessesMayOpenIsLeftToTheDriver) {
  for (const auto handles : {CU_MEM_HANDLE_TYPE_NONE, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR}) {
    CUmemoryPool mempool = create(handles);
    const CUdeviceptr address = allocate_from(mempool, 1000);
    EXPECT_EQ(is_in_pool(address), handles == CU_MEM_HANDLE_TYPE_NONE);
    EXPECT_OK(free_on(nullptr, address));
    EXPECT_OK(cu.cuMemPoolDestroy(mempool));
  }
}

}  // namespace moorage::testing
