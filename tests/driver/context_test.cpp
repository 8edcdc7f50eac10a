#include <sys/wait.h>

#include <thread>

#include "driver/fixture.hpp"

namespace moorage::testing {
namespace {

using Contexts = DriverTest;

TEST_F(Contexts, DevicesAreNumberedFromZero) {
  int count = 0;
  CUdevice device = -1;
  ASSERT_OK(cu.cuDeviceGetCount(&count));
  EXPECT_OK(cu.cuDeviceGet(&device, count - 1));
  EXPECT_EQ(device, count - 1);
  EXPECT_EQ(cu.cuDeviceGet(&device, count), CUDA_ERROR_INVALID_DEVICE);
  CUcontext none = nullptr;
  EXPECT_EQ(cu.cuDevicePrimaryCtxRetain(&none, count), CUDA_ERROR_INVALID_DEVICE);
}

TEST_F(Contexts, ADeviceIsNotItsOwnPeer) {
  int can = -1;
  EXPECT_OK(cu.cuDeviceCanAccessPeer(&can, 0, 0));
  EXPECT_EQ(can, 0);
}

TEST_F(Contexts, ThePrimaryContextIsSharedAndCounted) {
  CUcontext again = nullptr;
  ASSERT_OK(cu.cuDevicePrimaryCtxRetain(&again, 0));
  EXPECT_EQ(again, context);
  EXPECT_OK(cu.cuDevicePrimaryCtxRelease(0));
  unsigned flags = 0;
  int active = 0;
  EXPECT_OK(cu.cuDevicePrimaryCtxGetState(0, &flags, &active));
  EXPECT_EQ(active, 1);
}

TEST_F(Contexts, AContextCostsMemory) {
  std::size_t free_bytes = 0;
  std::size_t total_bytes = 0;
  std::size_t device_bytes = 0;
  ASSERT_OK(cu.cuMemGetInfo(&free_bytes, &total_bytes));
  ASSERT_OK(cu.cuDeviceTotalMem(&device_bytes, 0));
  EXPECT_EQ(total_bytes, device_bytes);
  EXPECT_GT(total_bytes - free_bytes, 64_MiB);
}

TEST_F(Contexts, ANewThreadHasNone) {
  std::thread{[&] {
    CUcontext current = context;
    CUdevice device = 0;
    CUdeviceptr address = 0;
    CUstream stream = nullptr;
    EXPECT_OK(cu.cuCtxGetCurrent(&current));
    EXPECT_EQ(current, nullptr);
    EXPECT_EQ(cu.cuCtxGetDevice(&device), CUDA_ERROR_INVALID_CONTEXT);
    EXPECT_EQ(cu.cuMemAlloc(&address, 512), CUDA_ERROR_INVALID_CONTEXT);
    EXPECT_EQ(cu.cuStreamCreate(&stream, 0), CUDA_ERROR_INVALID_CONTEXT);
    EXPECT_EQ(cu.cuStreamQuery(nullptr), CUDA_ERROR_INVALID_CONTEXT);
    EXPECT_EQ(cu.cuCtxPopCurrent(&current), CUDA_ERROR_INVALID_CONTEXT);

    EXPECT_OK(cu.cuCtxPushCurrent(context));
    EXPECT_OK(cu.cuCtxGetDevice(&device));
    EXPECT_OK(cu.cuCtxPopCurrent(&current));
    EXPECT_EQ(current, context);
    EXPECT_EQ(cu.cuCtxGetDevice(&device), CUDA_ERROR_INVALID_CONTEXT);
  }}.join();
}

TEST_F(Contexts, AForkedChildCannotUseTheDriver) {
  const pid_t child = fork();
  if (child == 0) _exit(cu.cuInit(0));
  int status = 0;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(WEXITSTATUS(status), CUDA_ERROR_NOT_INITIALIZED);
}

TEST_F(Contexts, ResultsHaveNames) {
  const char* name = nullptr;
  ASSERT_OK(cu.cuGetErrorName(CUDA_ERROR_OUT_OF_MEMORY, &name));
  EXPECT_STREQ(name, "CUDA_ERROR_OUT_OF_MEMORY");
}

}  // namespace
}  // namespace moorage::testing
