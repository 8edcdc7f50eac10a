// The primary context's references and state.
#include "runtime/native/fixture.hpp"

namespace moorage::testing {
namespace {

std::pair<bool, unsigned> primary_state() {
  unsigned flags = 0;
  int is_open = 0;
  EXPECT_OK(cuda().cuDevicePrimaryCtxGetState(0, &flags, &is_open));
  return {is_open != 0, flags};
}

TEST_F(Native, AResetKeepsTheReferencesAndClearsTheFlags) {
  fill(allocate(4_KiB), 1);
  SetUp();
  EXPECT_OK(DRIVER(cuDevicePrimaryCtxSetFlags)(0, CU_CTX_SCHED_BLOCKING_SYNC));
  EXPECT_EQ(primary_state().second & CU_CTX_SCHED_MASK, CU_CTX_SCHED_BLOCKING_SYNC);
  ASSERT_OK(DRIVER(cuDevicePrimaryCtxReset)(0));
  EXPECT_EQ(primary_state(), std::pair(false, 0U));
  EXPECT_OK(cu.cuDevicePrimaryCtxRelease(0));
  EXPECT_OK(cu.cuDevicePrimaryCtxRelease(0));
  EXPECT_EQ(cu.cuDevicePrimaryCtxRelease(0), CUDA_ERROR_INVALID_CONTEXT);
  SetUp();
}

TEST_F(Native, AClosedPrimaryContextStaysCurrentAndRefusesMemory) {
  const CUdeviceptr survivor = allocate_on(nullptr, 4_KiB);
  ASSERT_OK(cu.cuCtxSynchronize());
  ASSERT_OK(DRIVER(cuDevicePrimaryCtxReset)(0));
  CUdevice device = -1;
  CUdeviceptr address = 0;
  EXPECT_OK(cu.cuCtxGetDevice(&device));
  EXPECT_EQ(cu.cuMemAlloc(&address, 512), CUDA_ERROR_CONTEXT_IS_DESTROYED);
  EXPECT_EQ(DRIVER(cuMemAllocAsync)(&address, 512, nullptr), CUDA_ERROR_CONTEXT_IS_DESTROYED);
  EXPECT_EQ(cu.cuMemFree(survivor), CUDA_ERROR_CONTEXT_IS_DESTROYED);
  EXPECT_FALSE(primary_state().first);
  ASSERT_OK(cu.cuDevicePrimaryCtxRelease(0));
  SetUp();
  EXPECT_OK(cu.cuMemFree(survivor));
}

TEST_F(Native, AGreenContextHoldsThePrimaryOneOpen) {
  CUgreenCtx green = new_green_context();
  fill(allocate(4_KiB), 1);
  ASSERT_OK(cu.cuDevicePrimaryCtxRelease(0));
  EXPECT_TRUE(primary_state().first);
  ASSERT_OK(DRIVER(cuGreenCtxDestroy)(green));
  EXPECT_FALSE(primary_state().first);
  SetUp();
}

}  // namespace
}  // namespace moorage::testing
