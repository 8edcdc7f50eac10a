// Legacy IPC between two processes.
#include <unistd.h>

#include "runtime/native/pointers.hpp"

namespace moorage::testing {
namespace {

using Handles = std::vector<CUipcMemHandle>;

/// Runs `opener` in a new process. That runs the test up to here too, but gets the first's handles.
void in_another_process(Handles handles, const std::function<void(const Handles&)>& opener) {
  std::string text;
  for (const CUipcMemHandle& handle : handles) {
    for (const char byte : handle.reserved) text += std::to_string(byte) + ' ';
  }
  setenv("TEST_HANDLES", text.c_str(), 0);
  const auto open = [&] {
    std::istringstream numbers{std::getenv("TEST_HANDLES")};
    for (CUipcMemHandle& handle : handles) {
      for (char& byte : handle.reserved) {
        int number = 0;
        numbers >> number;
        byte = static_cast<char>(number);
      }
    }
    opener(handles);
    const auto* result = ::testing::UnitTest::GetInstance()->current_test_info()->result();
    for (int part = 0; part < result->total_part_count(); ++part) {
      std::cerr << result->GetTestPartResult(part);
    }
    _exit(result->Failed() ? 1 : 0);
  };
  // GoogleTest would run argv[0], which is only a name if we were found through PATH.
  ::testing::internal::SetInjectableArgvs(std::vector<std::string>{"/proc/self/exe"});
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(open(), ::testing::ExitedWithCode(0), "");
  unsetenv("TEST_HANDLES");
}

CUdeviceptr open_handle(const CUipcMemHandle& handle) {
  CUdeviceptr address = 0;
  EXPECT_OK(cuda().cuIpcOpenMemHandle(&address, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
  return address;
}

CUresult try_to_open(const CUipcMemHandle& handle) {
  CUdeviceptr address = 0;
  return cuda().cuIpcOpenMemHandle(&address, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
}

}  // namespace

TEST_F(Native, AHandleOpensItsBlockInAnotherProcess) {
  const std::vector<std::uint64_t> sizes{1001, 1002, 5'000'001};
  std::vector<CUdeviceptr> blocks;
  Handles handles;
  for (const std::uint64_t bytes : sizes) {
    fill(blocks.emplace_back(allocate(bytes)), static_cast<unsigned char>(bytes % 100), bytes);
    handles.push_back(handle_of(blocks.back() + 100));
    EXPECT_EQ(try_to_open(handles.back()), CUDA_ERROR_INVALID_CONTEXT);
  }
  in_another_process(handles, [&](const Handles& theirs) {
    for (std::size_t at = 0; at < sizes.size(); ++at) {
      const CUdeviceptr view = open_handle(theirs[at]);
      EXPECT_EQ(byte_at(view + sizes[at] - 1), sizes[at] % 100);
      EXPECT_EQ(retain_pages_at(view), CUDA_ERROR_INVALID_VALUE);
      EXPECT_EQ(open_handle(theirs[at]), view);
      EXPECT_OK(cu.cuIpcCloseMemHandle(view));
      fill(view, 77, 1);
      EXPECT_OK(cu.cuIpcCloseMemHandle(view));
      EXPECT_NE(cu.cuIpcCloseMemHandle(view), CUDA_SUCCESS);
    }
  });
  for (const CUdeviceptr block : blocks) EXPECT_EQ(byte_at(block), 77);
}

TEST_F(Served, AnOpenedBlockTellsOfItself) {
  in_another_process({handle_of(allocate(6_MiB))}, [&](const Handles& theirs) {
    const CUdeviceptr view = open_handle(theirs[0]);
    const CUdeviceptr inside = view + 5_MiB;
    const auto of = [&](CUpointer_attribute which) { return pointer_attribute(inside, which); };
    EXPECT_EQ(range_around(inside), Bounds(view, 6_MiB));
    EXPECT_EQ(buffer_id(inside), buffer_id(view));
    EXPECT_EQ(of(CU_POINTER_ATTRIBUTE_CONTEXT), address_of(context));
    EXPECT_EQ(of(CU_POINTER_ATTRIBUTE_MEMORY_TYPE), four_bytes(CU_MEMORYTYPE_DEVICE));
    EXPECT_EQ(of(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL), four_bytes(0));
    EXPECT_EQ(of(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE), four_bytes(0));
    EXPECT_EQ(of(CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES), 0);
    EXPECT_EQ(retain_pages_at(inside), CUDA_ERROR_INVALID_VALUE);
    CUipcMemHandle again;
    EXPECT_EQ(cu.cuIpcGetMemHandle(&again, view), CUDA_ERROR_INVALID_VALUE);
  });
}

TEST_F(ServedLibrary, AFreedBlocksHandleOpensNothingThoughItsPageIsMapped) {
  const CUdeviceptr kept = take(1024);
  const CUdeviceptr freed = take(1024);
  const CUipcMemHandle stale = handle_of(freed);
  const CUipcMemHandle good = handle_of(kept);
  give(freed);
  ASSERT_EQ(take(1024), freed);
  in_another_process({good, stale, handle_of(freed)}, [](const Handles& theirs) {
    const CUdeviceptr view = open_handle(theirs[0]);
    EXPECT_EQ(try_to_open(theirs[1]), CUDA_ERROR_INVALID_HANDLE);
    EXPECT_EQ(open_handle(theirs[2]), view + 1024);
    EXPECT_EQ(range_around(view + 1023), Bounds(view, 1024));
  });
}

TEST_F(ServedLibrary, ABlockThatOverflowedOpensWhole) {
  open(4_MiB, MOORAGE_MEMORY_OVERFLOW);
  const CUdeviceptr block = take(9_MiB);
  fill(block, 5, 9_MiB);
  in_another_process({handle_of(block)}, [&](const Handles& theirs) {
    const CUdeviceptr view = open_handle(theirs[0]);
    EXPECT_EQ(byte_at(view), 5);
    EXPECT_EQ(byte_at(view + 9_MiB - 1), 5);
    fill(view + 8_MiB, 6, 1);
  });
  EXPECT_EQ(byte_at(block + 8_MiB), 6);
}

/// As the custom all-reduce of vLLM and SGLang does after a capture.
TEST_F(ServedLibrary, FreedMemoryOfAnArenaOpensFromItsBase) {
  const moorage_arena arena = open_arena();
  take(3_MiB, arena);
  const CUdeviceptr input = take(7_MiB, arena);
  give(input);
  const CUdeviceptr base = pointer_attribute(input, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR);
  const CUipcMemHandle handle = handle_of(base);
  ASSERT_DONE(moorage_pool_trim(pool, 0));
  fill(input + 7_MiB - 1, 9, 1);
  in_another_process({handle}, [&](const Handles& theirs) {
    EXPECT_EQ(byte_at(open_handle(theirs[0]) + (input - base) + 7_MiB - 1), 9);
  });
}

}  // namespace moorage::testing
