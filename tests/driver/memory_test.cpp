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

TEST_F(Memory, RetainingGivesTheSameHandleWithOneMoreReference) {
  const auto handle = create();
  const CUdeviceptr address = map(handle);
  fill(address, 4);
  ASSERT_OK(cu.cuMemRelease(handle));
  CUmemGenericAllocationHandle retained = 0;
  for (int times = 0; times < 2; ++times) {
    ASSERT_OK(DRIVER(cuMemRetainAllocationHandle)(&retained, reinterpret_cast<void*>(address + 5)));
    EXPECT_EQ(retained, handle);
  }
  ASSERT_OK(cu.cuMemUnmap(address, page));
  ASSERT_OK(cu.cuMemRelease(retained));
  EXPECT_EQ(byte_at(map(retained)), 4);
  EXPECT_EQ(DRIVER(cuMemRetainAllocationHandle)(&retained, reinterpret_cast<void*>(address)),
            CUDA_ERROR_INVALID_VALUE);
}

TEST_F(Memory, AHandleHasThePropertiesThatItWasMadeWith) {
  CUmemAllocationProp found{};
  ASSERT_OK(DRIVER(cuMemGetAllocationPropertiesFromHandle)(&found, create(page, exportable())));
  EXPECT_EQ(found.type, CU_MEM_ALLOCATION_TYPE_PINNED);
  EXPECT_EQ(found.requestedHandleTypes, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  EXPECT_EQ(found.location.type, CU_MEM_LOCATION_TYPE_DEVICE);
  EXPECT_EQ(found.location.id, 0);
}

TEST_F(Memory, AccessBelongsToAMappingAndEndsWithIt) {
  const CUmemLocation gpu = properties().location;
  const auto access_at = [&](CUdeviceptr address) {
    unsigned long long flags = 99;
    EXPECT_OK(DRIVER(cuMemGetAccess)(&flags, &gpu, address));
    return flags;
  };
  for (const auto where : {CU_MEM_LOCATION_TYPE_DEVICE, CU_MEM_LOCATION_TYPE_HOST_NUMA}) {
    const auto handle = create(page, properties(where));
    const CUdeviceptr first = map(handle);
    const CUdeviceptr second = reserve(page);
    const CUmemAccessDesc reading{gpu, CU_MEM_ACCESS_FLAGS_PROT_READ};
    ASSERT_OK(cu.cuMemMap(second, page, 0, handle, 0));
    ASSERT_OK(cu.cuMemSetAccess(second, page, &reading, 1));
    EXPECT_EQ(access_at(first), CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    EXPECT_EQ(access_at(second), CU_MEM_ACCESS_FLAGS_PROT_READ);
    fill(first, 8);
    EXPECT_EQ(byte_at(second), 8);
    ASSERT_OK(cu.cuMemUnmap(first, page));
    ASSERT_OK(cu.cuMemMap(first, page, 0, handle, 0));
    EXPECT_EQ(access_at(first), CU_MEM_ACCESS_FLAGS_PROT_NONE);
  }
}

TEST_F(Memory, PartsAndGapsAreRefusedAsInvalidValues) {
  const CUdeviceptr address = reserve(4 * page);
  const auto handle = create(2 * page);
  EXPECT_EQ(cu.cuMemMap(address, page, 0, handle, 0), CUDA_ERROR_NOT_SUPPORTED);
  EXPECT_EQ(cu.cuMemMap(address, 2 * page, 0, handle, 1), CUDA_ERROR_INVALID_VALUE);
  ASSERT_OK(cu.cuMemMap(address, 2 * page, 0, handle, 0));
  EXPECT_EQ(allow(address, page), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(allow(address, 3 * page), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cu.cuMemUnmap(address + page, page), CUDA_ERROR_INVALID_VALUE);
  EXPECT_OK(cu.cuMemUnmap(address, 2 * page));
}

TEST_F(Memory, TheRangeAroundAMappedAddressIsItsMapping) {
  const CUdeviceptr address = reserve(4 * page);
  ASSERT_OK(cu.cuMemMap(address + page, 2 * page, 0, create(2 * page), 0));
  ASSERT_OK(allow(address + page, 2 * page));
  CUdeviceptr base = 0;
  std::size_t bytes = 0;
  ASSERT_OK(DRIVER(cuMemGetAddressRange)(&base, &bytes, address + 2 * page + 1));
  EXPECT_EQ(base, address + page);
  EXPECT_EQ(bytes, 2 * page);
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
