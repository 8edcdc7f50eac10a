#pragma once

#include <cstring>
#include <functional>

#include "runtime/native/fixture.hpp"

namespace moorage::testing {

/// What is left in a value's high half by an attribute of four bytes.
constexpr std::uint64_t kUntouched = 0xAAAA'AAAA'AAAA'AAAA;
constexpr std::uint64_t four_bytes(std::uint32_t value) { return kUntouched << 32 | value; }

inline std::uint64_t pointer_attribute(CUdeviceptr address, CUpointer_attribute which) {
  std::uint64_t alone = kUntouched;
  std::uint64_t among_others = kUntouched;
  void* target = &among_others;
  EXPECT_OK(cuda().cuPointerGetAttribute(&alone, which, address)) << which;
  EXPECT_OK(cuda().cuPointerGetAttributes(1, &which, &target, address)) << which;
  EXPECT_EQ(alone, among_others) << which;
  return alone;
}

inline std::uint64_t buffer_id(CUdeviceptr address) {
  return pointer_attribute(address, CU_POINTER_ATTRIBUTE_BUFFER_ID);
}

/// A base and a size.
using Bounds = std::pair<CUdeviceptr, std::size_t>;

/// The two ways to ask must agree.
inline Bounds range_around(CUdeviceptr address) {
  Bounds range;
  EXPECT_OK(DRIVER(cuMemGetAddressRange)(&range.first, &range.second, address));
  EXPECT_EQ(pointer_attribute(address, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR), range.first);
  EXPECT_EQ(pointer_attribute(address, CU_POINTER_ATTRIBUTE_RANGE_SIZE), range.second);
  return range;
}

inline CUresult retain_pages_at(CUdeviceptr address) {
  CUmemGenericAllocationHandle pages = 0;
  return DRIVER(cuMemRetainAllocationHandle)(&pages, reinterpret_cast<void*>(address));
}

inline CUipcMemHandle handle_of(CUdeviceptr address) {
  CUipcMemHandle handle{};
  EXPECT_OK(cuda().cuIpcGetMemHandle(&handle, address));
  return handle;
}

inline std::string bytes_of(const CUipcMemHandle& handle) {
  return {handle.reserved, sizeof handle.reserved};
}

/// A library's blocks, in a pool of its own, so that each case knows where they lie.
class ServedLibrary : public PoolTest {
 protected:
  void SetUp() override {
    PoolTest::SetUp();
    open(1_GiB);
  }

  CUdeviceptr take(std::uint64_t bytes, moorage_arena arena = 0) {
    if (arena == 0) return address_of(PoolTest::take(bytes));
    void* pointer = nullptr;
    EXPECT_DONE(moorage_arena_allocate(client, arena, bytes, nullptr, &pointer));
    return address_of(pointer);
  }
  static void give(CUdeviceptr address) { PoolTest::give(reinterpret_cast<void*>(address)); }
  moorage_arena open_arena() {
    moorage_arena arena = 0;
    EXPECT_DONE(moorage_arena_open(pool, &arena));
    return arena;
  }
};

}  // namespace moorage::testing
