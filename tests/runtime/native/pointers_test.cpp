// What the driver says of an address. On the driver alone, the `Native` cases show that it is what
// cuMemAlloc's memory answers.
#include "runtime/native/pointers.hpp"

#include <set>

namespace moorage::testing {
namespace {

CUresult ask_for_range(CUdeviceptr address) {
  Bounds range;
  return DRIVER(cuMemGetAddressRange)(&range.first, &range.second, address);
}

void expect_device_memory(CUdeviceptr base, std::uint64_t bytes) {
  for (const CUdeviceptr address : {base, base + 100, base + bytes - 1}) {
    const auto of = [&](CUpointer_attribute which) { return pointer_attribute(address, which); };
    EXPECT_EQ(range_around(address), Bounds(base, bytes));
    EXPECT_EQ(buffer_id(address), buffer_id(base));
    EXPECT_EQ(of(CU_POINTER_ATTRIBUTE_MEMORY_TYPE), four_bytes(CU_MEMORYTYPE_DEVICE));
    EXPECT_EQ(of(CU_POINTER_ATTRIBUTE_DEVICE_POINTER), address);
    EXPECT_EQ(of(CU_POINTER_ATTRIBUTE_IS_MANAGED), four_bytes(0));
    EXPECT_EQ(of(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL), four_bytes(0));
    EXPECT_EQ(of(CU_POINTER_ATTRIBUTE_MAPPED), four_bytes(1));
    EXPECT_EQ(of(CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES), 0);
    EXPECT_EQ(of(CU_POINTER_ATTRIBUTE_ACCESS_FLAGS), four_bytes(3));
    EXPECT_EQ(retain_pages_at(address), CUDA_ERROR_INVALID_VALUE);

    std::uint64_t on_host = kUntouched;
    void* target = &on_host;
    auto which = CU_POINTER_ATTRIBUTE_HOST_POINTER;
    EXPECT_EQ(cuda().cuPointerGetAttribute(target, which, address), CUDA_ERROR_INVALID_VALUE);
    EXPECT_OK(cuda().cuPointerGetAttributes(1, &which, &target, address));
    EXPECT_EQ(on_host, 0);

    const unsigned on = 1;
    EXPECT_OK(DRIVER(cuPointerSetAttribute)(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address));
    EXPECT_EQ(of(CU_POINTER_ATTRIBUTE_SYNC_MEMOPS), four_bytes(1));
    const CUmemLocation gpu{CU_MEM_LOCATION_TYPE_DEVICE, 0};
    unsigned long long access = 7;
    EXPECT_OK(DRIVER(cuMemGetAccess)(&access, &gpu, address));
    EXPECT_EQ(access, 0);
  }
}

void expect_from_cuda_malloc(CUdeviceptr base, std::uint64_t bytes, CUcontext context) {
  expect_device_memory(base, bytes);
  const CUdeviceptr last = base + bytes - 1;
  const auto of = [&](CUpointer_attribute which) { return pointer_attribute(last, which); };
  EXPECT_EQ(of(CU_POINTER_ATTRIBUTE_CONTEXT), address_of(context));
  EXPECT_EQ(of(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE), four_bytes(1));
  EXPECT_EQ(of(CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE), 0);
  EXPECT_EQ(of(CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR), round_down(base, page));
  EXPECT_EQ(of(CU_POINTER_ATTRIBUTE_MAPPING_SIZE), round_up(last, page) - round_down(base, page));
  EXPECT_EQ(of(CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID),
            pointer_attribute(base, CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID));
  EXPECT_EQ(ask_for_range(last + 1), CUDA_ERROR_NOT_FOUND);
  EXPECT_EQ(bytes_of(handle_of(last)), bytes_of(handle_of(base)));
}

/// Frees it if it is not, since a pinned block never takes the common path.
bool is_pinned(CUdeviceptr address) {
  moorage_block block;
  return moorage_try_free(reinterpret_cast<void*>(address), &block, sizeof block) == 0;
}

}  // namespace

TEST_F(Native, AnAddressTellsOfItsAllocation) {
  for (const std::uint64_t bytes : {1001, 5'000'001}) {
    expect_from_cuda_malloc(allocate(bytes), bytes, context);
  }
}

TEST_F(Native, AnAddressTellsOfItsContext) {
  CUcontext other = new_context();
  ASSERT_OK(cu.cuCtxSetCurrent(other));
  const CUdeviceptr address = allocate(4096);
  ASSERT_OK(cu.cuCtxSetCurrent(nullptr));
  EXPECT_EQ(pointer_attribute(address, CU_POINTER_ATTRIBUTE_CONTEXT), address_of(other));
  std::size_t bytes = 0;
  EXPECT_EQ(DRIVER(cuMemGetAddressRange)(nullptr, &bytes, address), CUDA_ERROR_INVALID_CONTEXT);
  EXPECT_OK(DRIVER(cuCtxDestroy)(other));
}

TEST_F(Native, AStreamOrderedAddressTellsOfItsMempool) {
  const CUdeviceptr address = allocate_on(nullptr, 5'000'001);
  ASSERT_OK(cu.cuStreamSynchronize(nullptr));
  expect_device_memory(address, 5'000'001);
  CUmemoryPool mempool = nullptr;
  ASSERT_OK(DRIVER(cuDeviceGetDefaultMemPool)(&mempool, 0));
  const auto of = [&](CUpointer_attribute which) { return pointer_attribute(address, which); };
  EXPECT_EQ(of(CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE), address_of(mempool));
  EXPECT_EQ(of(CU_POINTER_ATTRIBUTE_CONTEXT), 0);
  EXPECT_EQ(of(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE), four_bytes(0));
  EXPECT_EQ(of(CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE), four_bytes(0));
  CUipcMemHandle handle;
  EXPECT_EQ(cu.cuIpcGetMemHandle(&handle, address), CUDA_ERROR_INVALID_VALUE);
  EXPECT_OK(free_on(nullptr, address));
}

TEST_F(Native, EachLifeOfAnAddressHasItsOwnIdAndHandle) {
  const CUdeviceptr neighbour = allocate(4096);
  std::set<std::uint64_t> ids{buffer_id(neighbour)};
  std::set<std::string> handles{bytes_of(handle_of(neighbour))};
  for (int life = 0; life < 5; ++life) {
    const CUdeviceptr address = allocate(4_MiB);
    EXPECT_TRUE(ids.insert(buffer_id(address)).second);
    EXPECT_TRUE(handles.insert(bytes_of(handle_of(address))).second);
    ASSERT_OK(cu.cuMemFree(address));

    std::uint64_t value = 0;
    CUipcMemHandle handle;
    EXPECT_EQ(cu.cuPointerGetAttribute(&value, CU_POINTER_ATTRIBUTE_BUFFER_ID, address),
              CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(ask_for_range(address), CUDA_ERROR_NOT_FOUND);
    EXPECT_EQ(cu.cuIpcGetMemHandle(&handle, address), CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(retain_pages_at(address), CUDA_ERROR_INVALID_VALUE);
  }
}

TEST_F(Native, PagesThatTheProgramMappedKeepTheirOwnAnswers) {
  allocate(4096);
  const CUmemGenericAllocationHandle pages = create(page, exportable());
  const CUdeviceptr address = map(pages);
  EXPECT_EQ(pointer_attribute(address, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE),
            four_bytes(0));
  EXPECT_EQ(pointer_attribute(address, CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES), 1);
  CUmemGenericAllocationHandle again = 0;
  EXPECT_OK(DRIVER(cuMemRetainAllocationHandle)(&again, reinterpret_cast<void*>(address)));
  EXPECT_OK(cu.cuMemRelease(again));
  EXPECT_OK(cu.cuMemUnmap(address, page));
  EXPECT_OK(cu.cuMemRelease(pages));
}

TEST_F(Served, MarkingABlockMakesItsContextsCopiesSynchronous) {
  CUcontext fresh = new_context();
  ASSERT_OK(cu.cuCtxSetCurrent(fresh));
  const CUdeviceptr address = allocate(4096);
  EXPECT_EQ(pointer_attribute(address, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS), four_bytes(0));
  const unsigned on = 1;
  unsigned flags = 0;
  EXPECT_OK(DRIVER(cuPointerSetAttribute)(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address));
  EXPECT_OK(cu.cuCtxGetFlags(&flags));
  EXPECT_EQ(flags & CU_CTX_SYNC_MEMOPS, CU_CTX_SYNC_MEMOPS);
  EXPECT_OK(DRIVER(cuCtxDestroy)(fresh));
}

TEST_F(Served, AResetTakesAnExportedArenasPagesToo) {
  moorage_client* client = nullptr;
  moorage_arena arena = 0;
  void* block = nullptr;
  ASSERT_DONE(moorage_client_get(shared_pool(), "graphs", &client));
  ASSERT_DONE(moorage_arena_open(shared_pool(), &arena));
  ASSERT_DONE(moorage_arena_allocate(client, arena, 30_MiB, nullptr, &block));
  handle_of(address_of(block));
  ASSERT_DONE(moorage_free(block, MOORAGE_STREAM_ORIGIN));
  const std::uint64_t held = stats().held_bytes;
  ASSERT_OK(DRIVER(cuDevicePrimaryCtxReset)(0));
  EXPECT_LE(stats().held_bytes, held - 30_MiB);
}

TEST_F(ServedLibrary, ABlockAnswersAsIfFromCudaMalloc) {
  for (const std::uint64_t bytes : {1001, 1003, 5'000'001, 3'000'001}) {
    expect_from_cuda_malloc(take(bytes), bytes, context);
  }
}

TEST_F(ServedLibrary, FreeMemoryIsStillTheGpus) {
  const CUdeviceptr end = take(1024) + 1024;
  EXPECT_EQ(pointer_attribute(end, CU_POINTER_ATTRIBUTE_DEVICE_POINTER), end);
  EXPECT_EQ(pointer_attribute(end, CU_POINTER_ATTRIBUTE_MEMORY_TYPE),
            four_bytes(CU_MEMORYTYPE_DEVICE));
}

TEST_F(ServedLibrary, OnlyWhatATransportDoesPinsABlock) {
  const unsigned on = 1;
  int dma_buf = -1;
  const std::vector<std::function<void(CUdeviceptr)>> transports{
      handle_of,
      [&](CUdeviceptr at) {
        DRIVER(cuPointerSetAttribute)(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, at);
      },
      [&](CUdeviceptr at) {
        DRIVER(cuMemGetHandleForAddressRange)(&dma_buf, round_down(at, 64_KiB), 64_KiB,
                                              CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
      }};
  for (const auto& transport : transports) {
    const CUdeviceptr address = take(1024);
    transport(address + 5);
    EXPECT_TRUE(is_pinned(address));
  }
  const CUdeviceptr address = take(1024);
  pointer_attribute(address, CU_POINTER_ATTRIBUTE_CONTEXT);
  pointer_attribute(address, CU_POINTER_ATTRIBUTE_DEVICE_POINTER);
  buffer_id(address);
  range_around(address);
  EXPECT_FALSE(is_pinned(address));
}

TEST_F(ServedLibrary, ABlockKeepsItsIdWhileThousandsComeAndGo) {
  const CUdeviceptr kept = take(512);
  const std::uint64_t id = buffer_id(kept);
  std::set ids{id};
  for (std::uint64_t life = 1; life < 2500; ++life) {
    const CUdeviceptr address = take(512);
    ASSERT_TRUE(ids.insert(buffer_id(address)).second);
    if (life % 2 == 0) give(address);
  }
  EXPECT_EQ(buffer_id(kept), id);
}

TEST_F(ServedLibrary, OverflowedPagesAnswerAsDeviceMemory) {
  open(4_MiB, MOORAGE_MEMORY_OVERFLOW);
  const CUdeviceptr block = take(9_MiB);
  expect_from_cuda_malloc(block, 9_MiB, context);
  EXPECT_EQ(pointer_attribute(block, CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE),
            four_bytes(0));
}

TEST_F(ServedLibrary, PlainAllocationsKeepTheDriversAnswers) {
  open(1_GiB, MOORAGE_MEMORY_PLAIN);
  EXPECT_EQ(range_around(take(1001)), range_around(take(1001)));
}

TEST_F(ServedLibrary, AnArenasBaseStaysWhileItGrowsOnBothSides) {
  const CUdeviceptr below = take(8_MiB);
  const moorage_arena arena = open_arena();
  const CUdeviceptr first = take(4_MiB, arena);
  ASSERT_EQ(first, below + 8_MiB);
  EXPECT_EQ(range_around(first + 3_MiB), Bounds(first, 4_MiB));
  const std::uint64_t id = buffer_id(first);

  give(below);
  ASSERT_DONE(moorage_pool_trim(pool, 0));
  ASSERT_EQ(take(8_MiB, arena), below);
  take(2_MiB, arena);
  EXPECT_EQ(range_around(first + 3_MiB), Bounds(first, 6_MiB));
  EXPECT_EQ(range_around(below + 5), Bounds(below, 14_MiB));
  EXPECT_NE(buffer_id(first), id);
}

TEST_F(ServedLibrary, AClosedArenaLetsGoOfAllButItsLiveBlocks) {
  const moorage_arena arena = open_arena();
  const CUdeviceptr kept = take(2_MiB, arena);
  const CUdeviceptr freed = take(30_MiB, arena);
  give(freed);
  handle_of(freed);
  ASSERT_DONE(moorage_arena_close(pool, arena));
  const std::uint64_t held = stats().held_bytes;
  ASSERT_DONE(moorage_pool_trim(pool, 0));
  EXPECT_LE(stats().held_bytes, held - 30_MiB);
  EXPECT_TRUE(is_pinned(kept));
  EXPECT_EQ(range_around(kept), Bounds(kept, 2_MiB));
}

}  // namespace moorage::testing
