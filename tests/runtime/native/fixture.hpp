#pragma once

#include <chrono>
#include <cstdlib>
#include <map>
#include <thread>

#include "memory/pool_contract/fixture.hpp"

namespace moorage::testing {

/// A program that calls only the driver. Under the guard the pool serves it, within `kLimit`.
class Native : public DriverTest {
 protected:
  static constexpr std::uint64_t kLimit = 1_GiB;

  void SetUp() override {
    setenv("MOORAGE_SHARE", "native", 1);
    setenv("MOORAGE_POOL_LIMIT", std::to_string(kLimit).c_str(), 1);
    DriverTest::SetUp();
  }
  /// Each case starts with no memory, also where they share a process.
  void TearDown() override {
    EXPECT_OK(DRIVER(cuDevicePrimaryCtxReset)(0));
    EXPECT_OK(cu.cuDevicePrimaryCtxRelease(0));
  }

  static CUdeviceptr allocate_on(CUstream stream, std::uint64_t bytes) {
    CUdeviceptr address = 0;
    EXPECT_OK(DRIVER(cuMemAllocAsync)(&address, bytes, stream));
    return address;
  }
  static CUresult free_on(CUstream stream, CUdeviceptr address) {
    return DRIVER(cuMemFreeAsync)(address, stream);
  }

  std::uint64_t free_bytes() {
    std::size_t free = 0;
    std::size_t total = 0;
    EXPECT_OK(cu.cuMemGetInfo(&free, &total));
    return free;
  }

  static moorage_pool* shared_pool() {
    moorage_pool* pool = nullptr;
    EXPECT_DONE(moorage_pool_get(0, &pool));
    return pool;
  }
  static moorage_stats stats() {
    moorage_stats result{};
    EXPECT_DONE(moorage_pool_stats(shared_pool(), &result, sizeof result));
    return result;
  }
  /// Gives the thread that returns memory up to 20 seconds.
  static bool comes_to_hold_at_most(std::uint64_t bytes) {
    for (int tries = 0; tries < 4000 && stats().held_bytes > bytes; ++tries) {
      std::this_thread::sleep_for(std::chrono::milliseconds{5});
    }
    return stats().held_bytes <= bytes;
  }
  static bool is_in_pool(CUdeviceptr address) {
    moorage_block block;
    return moorage_block_get(reinterpret_cast<void*>(address), &block, sizeof block) == MOORAGE_OK;
  }
};

/// For what shows that the pool did the serving.
using Served = Native;

}  // namespace moorage::testing
