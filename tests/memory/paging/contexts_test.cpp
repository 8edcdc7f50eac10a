// Threads in contexts of their own, while another thread opens and closes the primary one.

#include <future>
#include <random>

#include "memory/paging/job.hpp"

namespace moorage::testing {
namespace {

Array native_array(std::uint64_t bytes, CUstream stream, bool is_in_order, std::uint64_t key) {
  Array array{Cells{0, Job::kStride, bytes / Job::kStride}};
  if (is_in_order) {
    PERSIST(cuMemAllocAsync(&array.cells.address, bytes, stream));
  } else {
    PERSIST(cuMemAlloc(&array.cells.address, bytes));
  }
  array.apply(Fill{array.cells, key}, stream);
  return array;
}

/// The blocks of `cuMemAlloc` are left to go with the context.
void work_in_own_context(std::uint64_t seed) {
  std::mt19937_64 random{seed};
  CUcontext context = nullptr;
  PERSIST(cuCtxCreate(&context, nullptr, 0, 0));
  CUstream stream = Job::new_stream();
  const auto make = [&](bool is_in_order) {
    return native_array((1 + random() % 10) * 1_MiB, stream, is_in_order, random());
  };
  std::vector arrays{make(true), make(false), make(false), make(false)};
  for (int step = 0; step < 40; ++step) {
    arrays[random() % arrays.size()].stir(stream);
    if (random() % 4 != 0) continue;
    arrays[0].expect({}, stream);
    PERSIST(cuMemFreeAsync(arrays[0].cells.address, stream));
    arrays[0] = make(true);
  }
  for (const Array& array : arrays) array.expect({}, stream);
  PERSIST(cuMemFreeAsync(arrays[0].cells.address, stream));
  PERSIST(cuStreamSynchronize(stream));
  PERSIST(cuCtxDestroy(context));
}

class OwnContexts : public ::testing::TestWithParam<std::string> {
 protected:
  template <typename Close>
  static void work_beside(Close close) {
    alarm(120);
    setenv("MOORAGE_MEMORY", GetParam().c_str(), 1);
    setenv("MOORAGE_SHARE", "native", 1);
    if (GetParam() != "device") setenv("MOORAGE_POOL_LIMIT", std::to_string(32_MiB).c_str(), 1);
    PERSIST(cuInit(0));
    moorage_sim_lag(1);
    // The guard shares a caller's name between threads by atomics that TSan cannot see.
    work_in_own_context(200);
    const auto lives = [](std::uint64_t first) {
      for (std::uint64_t seed = first; seed < first + 15; ++seed) work_in_own_context(seed);
    };
    std::array threads{std::async(std::launch::async, lives, 0),
                       std::async(std::launch::async, lives, 100)};
    for (std::future<void>& thread : threads) {
      while (thread.wait_for(std::chrono::milliseconds{2}) != std::future_status::ready) {
        CUcontext primary = nullptr;
        PERSIST(cuDevicePrimaryCtxRetain(&primary, 0));
        close();
      }
      thread.get();
    }
    EXPECT_EQ(Expect::failures, 0U) << "wrong bytes";
    EXPECT_EQ(moorage_sim_violations(), 0U) << moorage_sim_last_violation();
  }
};

TEST_P(OwnContexts, OutliveReleasesOfThePrimaryOne) {
  work_beside([] { PERSIST(cuDevicePrimaryCtxRelease(0)); });
}

TEST_P(OwnContexts, OutliveResetsOfThePrimaryOne) {
  work_beside([] {
    PERSIST(cuDevicePrimaryCtxReset(0));
    PERSIST(cuDevicePrimaryCtxRelease(0));
  });
}

INSTANTIATE_TEST_SUITE_P(, OwnContexts, ::testing::Values("device", "overflow", "paged"),
                         [](const auto& one) { return one.param; });

}  // namespace
}  // namespace moorage::testing
