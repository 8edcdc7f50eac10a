#include "base/descriptor.hpp"
#include "driver/fixture.hpp"

namespace moorage::testing {
namespace {

using Memory = DriverTest;

TEST_F(Memory, PlainAllocationsAreAlignedAndKeepTheirBytes) {
  const CUdeviceptr address = allocate(1000);
  EXPECT_EQ(address % 256, 0U);
  const unsigned char value = 42;
  EXPECT_OK(cu.cuMemcpyHtoD(address + 999, &value, 1));
  EXPECT_EQ(byte_at(address + 999), 42);
  EXPECT_EQ(cu.cuMemFree(address + 256), CUDA_ERROR_INVALID_VALUE);
  EXPECT_OK(cu.cuMemFree(address));
}

TEST_F(Memory, NothingAndTooMuchAreRefused) {
  std::size_t total = 0;
  ASSERT_OK(cu.cuDeviceTotalMem(&total, 0));
  CUdeviceptr address = 0;
  CUmemGenericAllocationHandle handle = 0;
  const CUmemAllocationProp kind = properties();
  EXPECT_EQ(cu.cuMemAlloc(&address, 0), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cu.cuMemAlloc(&address, 2 * total), CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_EQ(cu.cuMemCreate(&handle, round_up(2 * total, page), &kind, 0), CUDA_ERROR_OUT_OF_MEMORY);
}

TEST_F(Memory, PagesComeInMultiplesOfTwoMebibytes) {
  ASSERT_EQ(attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED), 1);
  const CUmemAllocationProp kind = properties();
  std::size_t unit = 0;
  ASSERT_OK(cu.cuMemGetAllocationGranularity(&unit, &kind, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  EXPECT_EQ(unit, page);
  CUmemGenericAllocationHandle handle = 0;
  EXPECT_EQ(cu.cuMemCreate(&handle, page / 2, &kind, 0), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(Memory, AReservationMayBeLargerThanTheDevice) {
  const CUdeviceptr address = reserve(256_GiB);
  EXPECT_EQ(address % page, 0U);
  EXPECT_OK(cu.cuMemAddressFree(address, 256_GiB));
}

TEST_F(Memory, APageKeepsItsBytesWhenItMoves) {
  const auto handle = create();
  const CUdeviceptr first = map(handle);
  fill(first, 7);
  ASSERT_OK(cu.cuMemUnmap(first, page));
  EXPECT_EQ(byte_at(map(handle)), 7);
}

TEST_F(Memory, APageCanBeAtTwoAddresses) {
  const auto handle = create();
  const CUdeviceptr first = map(handle);
  const CUdeviceptr second = map(handle);
  fill(first, 9);
  EXPECT_EQ(byte_at(second), 9);
}

TEST_F(Memory, AMappingOutlivesItsHandle) {
  const auto handle = create();
  const CUdeviceptr address = map(handle);
  ASSERT_OK(cu.cuMemRelease(handle));
  fill(address, 3);
  EXPECT_EQ(byte_at(address), 3);
  EXPECT_OK(cu.cuMemUnmap(address, page));
  EXPECT_OK(cu.cuMemAddressFree(address, page));
}

TEST_F(Memory, AHandleIsMappedWholeAndOnFreeAddresses) {
  const auto handle = create(2 * page);
  const CUdeviceptr address = reserve(2 * page);
  EXPECT_EQ(cu.cuMemMap(address, page, page, handle, 0), CUDA_ERROR_NOT_SUPPORTED);
  ASSERT_OK(cu.cuMemMap(address, 2 * page, 0, handle, 0));
  EXPECT_NE(cu.cuMemMap(address, page, 0, create(), 0), CUDA_SUCCESS);
  EXPECT_NE(cu.cuMemUnmap(address, page), CUDA_SUCCESS);
}

TEST_F(Memory, OneCallCoversNeighbouringMappings) {
  const CUdeviceptr address = reserve(2 * page);
  ASSERT_OK(cu.cuMemMap(address, page, 0, create(), 0));
  ASSERT_OK(cu.cuMemMap(address + page, page, 0, create(), 0));
  ASSERT_OK(allow(address, 2 * page));
  fill(address + page - 32, 5);
  EXPECT_EQ(byte_at(address + page + 31), 5);
  EXPECT_OK(cu.cuMemUnmap(address, 2 * page));
}

TEST_F(Memory, DeviceAndHostPagesShareARange) {
  const CUdeviceptr address = reserve(2 * page);
  const auto on_host = create(page, properties(CU_MEM_LOCATION_TYPE_HOST_NUMA));
  ASSERT_OK(cu.cuMemMap(address, page, 0, create(), 0));
  ASSERT_OK(cu.cuMemMap(address + page, page, 0, on_host, 0));
  ASSERT_OK(allow(address, page));
  ASSERT_OK(allow(address + page, page));
  fill(address + page - 32, 6);
  EXPECT_EQ(byte_at(address + page - 1), 6);
  EXPECT_EQ(byte_at(address + page), 6);
}

TEST_F(Memory, AnExportedPageIsTheSameMemory) {
  constexpr auto by_descriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  int fd = -1;
  EXPECT_NE(cu.cuMemExportToShareableHandle(&fd, create(), by_descriptor, 0), CUDA_SUCCESS);

  const auto handle = create(page, exportable());
  const CUdeviceptr original = map(handle);
  fill(original, 1);
  ASSERT_OK(cu.cuMemExportToShareableHandle(&fd, handle, by_descriptor, 0));
  Descriptor exported{fd};
  CUmemGenericAllocationHandle imported = 0;
  ASSERT_OK(cu.cuMemImportFromShareableHandle(
      &imported, reinterpret_cast<void*>(static_cast<std::intptr_t>(fd)), by_descriptor));
  exported.reset();
  const CUdeviceptr copy = map(imported);
  EXPECT_EQ(byte_at(copy), 1);
  fill(copy, 2);
  EXPECT_EQ(byte_at(original), 2);
}

TEST_F(Memory, LegacyIpcTakesOnlyPlainAllocations) {
  CUipcMemHandle handle{};
  EXPECT_OK(cu.cuIpcGetMemHandle(&handle, allocate(page)));
  EXPECT_NE(cu.cuIpcGetMemHandle(&handle, map(create())), CUDA_SUCCESS);
}

}  // namespace
}  // namespace moorage::testing
