#include <dlfcn.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <array>
#include <cstdlib>

#include "driver/fixture.hpp"
#include "driver/table/entry_points.hpp"
#include "moorage/simulator.h"

namespace moorage::testing {
namespace {

TEST(SimulatedInit, VisibilityIsReadOnce) {
  int count = 0;
  EXPECT_EQ(cuDeviceGetCount(&count), CUDA_ERROR_NOT_INITIALIZED);
  setenv("CUDA_VISIBLE_DEVICES", "2,0,1", 1);
  ASSERT_OK(cuInit(0));
  setenv("CUDA_VISIBLE_DEVICES", "0", 1);
  ASSERT_OK(cuInit(0));
  EXPECT_OK(cuDeviceGetCount(&count));
  EXPECT_EQ(count, 3);
  CUuuid uuid{};
  ASSERT_OK(cuDeviceGetUuid(&uuid, 0));
  EXPECT_EQ(std::string_view(uuid.bytes, 4), "\xab\xcd\x08\x62");
}

TEST(SimulatedInit, AnEmptyListHasNoDevice) {
  setenv("CUDA_VISIBLE_DEVICES", "", 1);
  EXPECT_EQ(cuInit(0), CUDA_ERROR_NO_DEVICE);
}

TEST(SimulatedInit, ARepeatedDeviceIsInvalid) {
  setenv("CUDA_VISIBLE_DEVICES", "0,0", 1);
  EXPECT_EQ(cuInit(0), CUDA_ERROR_INVALID_DEVICE);
}

using SimulatedMachine = DriverTest;

TEST_F(SimulatedMachine, EveryEntryPointIsFoundByName) {
  void* found = nullptr;
  for (const EntryPoint& row : entry_points()) {
    void* const exported = dlsym(RTLD_DEFAULT, std::string{row.symbol}.c_str());
    if (exported == nullptr) continue;
    const std::string name{plain_name(row.symbol)};
    EXPECT_OK(cuGetProcAddress(name.c_str(), &found, row.since, 0, nullptr));
    EXPECT_TRUE(found == exported || row.symbol == "cuEventElapsedTime") << row.symbol;
  }
  auto status = CU_GET_PROC_ADDRESS_SUCCESS;
  EXPECT_OK(cuGetProcAddress("cuStreamGetId", &found, 11080, 0, &status));
  EXPECT_EQ(status, CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT);
  EXPECT_OK(cuGetProcAddress("cuMemcpyAsync", &found, 4000,
                             CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, nullptr));
  EXPECT_EQ(found, nullptr);
}

TEST_F(SimulatedMachine, PerThreadVariantsUseTheThreadsStream) {
  decltype(&cuStreamGetId) get_id = nullptr;
  ASSERT_OK(cuGetProcAddress("cuStreamGetId", reinterpret_cast<void**>(&get_id), 12000,
                             CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, nullptr));
  unsigned long long of_null = 0;
  unsigned long long of_thread = 1;
  EXPECT_OK(get_id(nullptr, &of_null));
  EXPECT_OK(cu.cuStreamGetId(CU_STREAM_PER_THREAD, &of_thread));
  EXPECT_EQ(of_null, of_thread);
}

TEST_F(SimulatedMachine, AWholeCardOfPagesNeedsFewDescriptors) {
  const rlimit few{64, 64};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &few), 0);
  constexpr std::uint64_t pages = 15'000;
  const CUdeviceptr address = reserve(pages * page);
  for (std::uint64_t index = 0; index < pages; ++index) {
    ASSERT_OK(cu.cuMemMap(address + index * page, page, 0, create(page, exportable()), 0));
  }
  ASSERT_OK(allow(address, pages * page));
  fill(address + pages * page - 64, 8);
  EXPECT_EQ(byte_at(address + pages * page - 1), 8);
}

TEST_F(SimulatedMachine, APeerNeedsPermission) {
  const CUdeviceptr plain = allocate(64);
  const CUdeviceptr mapped = map(create());
  CUcontext other = nullptr;
  ASSERT_OK(cuCtxCreate(&other, nullptr, 0, 1));
  EXPECT_EQ(cu.cuMemsetD8Async(plain, 1, 64, nullptr), CUDA_ERROR_INVALID_VALUE);
  ASSERT_OK(cu.cuCtxEnablePeerAccess(context, 0));
  EXPECT_EQ(cu.cuCtxEnablePeerAccess(context, 0), CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
  EXPECT_OK(cu.cuMemsetD8Async(plain, 1, 64, nullptr));
  // Peer access between contexts does not reach mapped pages.
  EXPECT_EQ(cu.cuMemsetD8Async(mapped, 1, 64, nullptr), CUDA_ERROR_INVALID_VALUE);
  ASSERT_OK(allow(mapped, page, 1));
  EXPECT_OK(cu.cuMemsetD8Async(mapped, 1, 64, nullptr));
}

TEST_F(SimulatedMachine, AContextTakesItsAllocationsWithIt) {
  allocate(page);
  ASSERT_OK(cuDevicePrimaryCtxReset(0));
  EXPECT_EQ(moorage_sim_device_bytes(0), 0U);
  EXPECT_EQ(cu.cuCtxSynchronize(), CUDA_ERROR_CONTEXT_IS_DESTROYED);
}

constexpr CUmemLocation first_gpu{CU_MEM_LOCATION_TYPE_DEVICE, 0};
constexpr CUmemLocation second_node{CU_MEM_LOCATION_TYPE_HOST_NUMA, 1};

TEST_F(SimulatedMachine, HintsAreCheckedAndRecorded) {
  CUdeviceptr managed = 0;
  ASSERT_OK(cu.cuMemAllocManaged(&managed, 40_GiB, CU_MEM_ATTACH_GLOBAL));
  std::vector<char> ordinary(8_KiB);
  const auto system = reinterpret_cast<CUdeviceptr>(ordinary.data());
  constexpr auto refused = CUDA_ERROR_INVALID_VALUE;
  EXPECT_EQ(cu.cuMemAdvise(system, 4_KiB, CU_MEM_ADVISE_SET_PREFERRED_LOCATION, first_gpu),
            refused);
  EXPECT_EQ(cu.cuMemPrefetchAsync(allocate(64), 64, first_gpu, 0, nullptr), refused);
  EXPECT_EQ(cu.cuMemPrefetchAsync(managed, 41_GiB, first_gpu, 0, nullptr), refused);
  EXPECT_EQ(cu.cuMemAdvise(managed, page, CU_MEM_ADVISE_SET_ACCESSED_BY, second_node), refused);
  EXPECT_OK(cu.cuMemAdvise(managed, page, CU_MEM_ADVISE_SET_PREFERRED_LOCATION, second_node));
  EXPECT_OK(cu.cuMemPrefetchAsync(managed + page, 64, first_gpu, 0, nullptr));

  std::array<moorage_sim_hint, 2> hints{};
  ASSERT_EQ(moorage_sim_hints(hints.data(), hints.size()), 2U);
  EXPECT_EQ(hints[0].advice, CU_MEM_ADVISE_SET_PREFERRED_LOCATION);
  EXPECT_EQ(hints[0].location_id, 1);
  EXPECT_EQ(hints[1].advice, 0);
  EXPECT_EQ(hints[1].address, managed + page);
}

class SimulatedAts : public DriverTest {
  void SetUp() override {
    setenv("MOORAGE_SIMULATE", "dgx-spark-gb10", 1);
    DriverTest::SetUp();
  }
};

TEST_F(SimulatedAts, TheDeviceUsesOrdinaryMemory) {
  EXPECT_EQ(attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS), 1);
  EXPECT_EQ(attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES), 1);
  std::vector<char> ordinary(8_KiB);
  const auto system = reinterpret_cast<CUdeviceptr>(ordinary.data());
  EXPECT_OK(cu.cuMemAdvise(system, 4_KiB, CU_MEM_ADVISE_SET_PREFERRED_LOCATION, first_gpu));
  fill(system, 5);
  EXPECT_EQ(ordinary[63], 5);
}

TEST(SimulatedIpc, AnotherProcessWritesTheSameBytes) {
  std::array<int, 2> channel{};
  ASSERT_EQ(pipe(channel.data()), 0);
  const pid_t child = fork();
  CUcontext context = nullptr;
  CUipcMemHandle handle{};
  CUdeviceptr address = 0;
  const bool started = cuInit(0) == CUDA_SUCCESS && cuCtxCreate(&context, nullptr, 0, 0) == 0;
  if (child == 0) {
    close(channel[1]);
    const bool opened = started && read(channel[0], &handle, sizeof handle) > 0 &&
                        cuIpcOpenMemHandle(&address, handle, 0) == CUDA_SUCCESS;
    if (opened) ++*reinterpret_cast<char*>(address);
    _exit(opened ? cuIpcCloseMemHandle(address) : 99);
  }
  ASSERT_OK(cuMemAlloc(&address, 100));
  ASSERT_OK(cuMemsetD8Async(address, 41, 100, nullptr));
  ASSERT_OK(cuIpcGetMemHandle(&handle, address));
  ASSERT_GT(write(channel[1], &handle, sizeof handle), 0);
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(*reinterpret_cast<char*>(address), 42);
}

}  // namespace
}  // namespace moorage::testing
