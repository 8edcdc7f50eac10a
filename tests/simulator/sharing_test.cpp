#include <sys/wait.h>
#include <csignal>

#include "driver/fixture.hpp"
#include "driver/table/nvml.hpp"
#include "moorage/simulator.h"
#include "scratch_folder.hpp"

namespace moorage::testing {
namespace {

CUresult start_and_take(std::uint64_t bytes) {
  CUcontext context = nullptr;
  CUdeviceptr address = 0;
  cuInit(0);
  moorage_sim_set_capacity(0, 1_GiB);
  cuDevicePrimaryCtxRetain(&context, 0);
  cuCtxSetCurrent(context);
  return cuMemAlloc(&address, bytes);
}

TEST(SharedCapacity, AnotherProcessCountsUntilItIsKilled) {
  const ScratchFolder folder;
  setenv("MOORAGE_SIMULATE_SHARED", folder.path().c_str(), 1);
  const pid_t other = fork();
  if (other == 0) {
    if (start_and_take(600_MiB) == CUDA_SUCCESS) raise(SIGSTOP);
    _exit(1);
  }
  int status = 0;
  waitpid(other, &status, WUNTRACED);
  ASSERT_TRUE(WIFSTOPPED(status));

  EXPECT_EQ(start_and_take(600_MiB), CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_OK(start_and_take(100_MiB));
  std::size_t free = 0;
  EXPECT_OK(cuMemGetInfo(&free, nullptr));
  EXPECT_EQ(free, 324_MiB);
  nvmlDevice_t device{};
  EXPECT_EQ(nvml().nvmlDeviceGetHandleByIndex(0, &device), NVML_SUCCESS);
  nvmlMemory_t memory{};
  EXPECT_EQ(nvml().nvmlDeviceGetMemoryInfo(device, &memory), NVML_SUCCESS);
  EXPECT_EQ(memory.used, 700_MiB);
  std::array<nvmlProcessInfo_t, 2> processes{};
  unsigned count = processes.size();
  EXPECT_EQ(nvml().nvmlDeviceGetComputeRunningProcesses(device, &count, processes.data()),
            NVML_SUCCESS);
  EXPECT_EQ(count, 2U);
  for (const auto& one : processes) {
    EXPECT_EQ(one.usedGpuMemory, std::cmp_equal(one.pid, other) ? 600_MiB : 100_MiB);
  }

  kill(other, SIGKILL);
  waitpid(other, &status, 0);
  EXPECT_OK(start_and_take(600_MiB));
}

}  // namespace
}  // namespace moorage::testing
