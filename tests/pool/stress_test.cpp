// Random allocations on lagging streams, with a failing driver, checked against a model.
#include <list>
#include <mutex>
#include <random>
#include <thread>

#include "moorage/simulator.h"
#include "pool_contract/fixture.hpp"

namespace moorage::testing {

class Stress : public PoolTest,
               public ::testing::WithParamInterface<std::tuple<moorage_memory, int>> {
 protected:
  /// Work queued on a block. Its stream sets `done` on getting there.
  struct Use {
    std::size_t stream;
    CUdeviceptr start;
    CUdeviceptr end;
    std::shared_ptr<std::atomic<bool>> done;
  };
  struct Block {
    void* pointer;
    std::uint64_t bytes;
    std::size_t stream;
  };
  static constexpr std::size_t kAny = 5;
  static constexpr std::uint64_t kLimit = 64_MiB;

  void start(moorage_memory memory, unsigned seed) {
    options.host_limit_bytes = 16_MiB;
    open(kLimit, memory);
    streams = {nullptr,      held_stream(), held_stream(),
               new_stream(), new_stream(),  MOORAGE_STREAM_ANY};
    for (std::size_t i = 0; i < kAny; ++i) ASSERT_EQ(moorage_sim_hold(streams[i]), 0);
    give(take(1));
    ASSERT_EQ(moorage_sim_fail_randomly("cuMemCreate,cuMemAlloc,cuMemMap,cuMemSetAccess", 0.02,
                                        CUDA_ERROR_OUT_OF_MEMORY, seed),
              0);
    ASSERT_EQ(moorage_sim_fail_randomly(
                  "cuMemUnmap,cuMemRelease,cuMemFree,cuMemGetInfo,cuEventCreate,cuEventRecord,"
                  "cuEventQuery,cuEventSynchronize,cuStreamQuery,cuCtxSynchronize",
                  0.01, CUDA_ERROR_UNKNOWN, seed),
              0);
  }

  void step(std::mt19937& random) {
    const auto choice = random() % 100;
    if (choice < 42) {
      allocate_one(1 + random() % (random() % 3 == 0 ? 12_MiB : 300_KiB), random() % streams.size(),
                   random);
    } else if (choice < 82) {
      free_one(random);
    } else if (choice < 99) {
      moorage_sim_advance(streams[random() % kAny], random() % 12);
    } else {
      moorage_pool_trim(pool, 0);
    }
    ASSERT_EQ(moorage_sim_violations(), 0) << moorage_sim_last_violation();
    ASSERT_LE(stats().held_bytes, kLimit);
  }

  void allocate_one(std::uint64_t bytes, std::size_t stream, std::mt19937& random) {
    Block block{nullptr, bytes, stream};
    if (moorage_allocate(client, bytes, streams[stream], &block.pointer) != MOORAGE_OK) return;
    const CUdeviceptr start = address_of(block.pointer);
    const std::lock_guard lock{model};
    ++successes;
    for (const Block& other : live) {
      ASSERT_TRUE(start + bytes <= address_of(other.pointer) ||
                  address_of(other.pointer) + other.bytes <= start);
    }
    uses.remove_if([](const Use& use) { return use.done->load(); });
    for (const Use& use : uses) {
      ASSERT_TRUE(use.stream == stream || start + bytes <= use.start || use.end <= start)
          << "stream " << stream << " got memory that stream " << use.stream << " still uses";
    }
    queue_use(block, stream == kAny ? random() % kAny : stream);
    if (random() % 5 == 0) {
      const std::size_t other = random() % kAny;
      ASSERT_DONE(moorage_record_stream(block.pointer, streams[other]));
      queue_use(block, other);
    }
    live.push_back(block);
  }

  void queue_use(const Block& block, std::size_t stream) {
    const CUdeviceptr start = address_of(block.pointer);
    // A byte in each page is enough for the driver to object if that page is unmapped.
    for (std::uint64_t at = 0; at < block.bytes + page; at += page) {
      ASSERT_OK(cu.cuMemsetD8Async(start + std::min(at, block.bytes - 1), 1, 1, streams[stream]));
    }
    using Flag = std::shared_ptr<std::atomic<bool>>;
    const Flag done = std::make_shared<std::atomic<bool>>(false);
    const auto set = [](void* flag) { **std::unique_ptr<Flag>{static_cast<Flag*>(flag)} = true; };
    ASSERT_OK(cu.cuLaunchHostFunc(streams[stream], set, new Flag{done}));
    uses.push_back({stream, start, start + block.bytes, done});
  }

  void free_one(std::mt19937& random) {
    std::unique_lock lock{model};
    if (live.empty()) return;
    std::swap(live[random() % live.size()], live.back());
    const Block block = live.back();
    live.pop_back();
    lock.unlock();
    give(block.pointer, random() % 2 == 0 ? streams[block.stream] : MOORAGE_STREAM_ORIGIN);
  }

  std::vector<CUstream> streams;
  std::mutex model;
  std::vector<Block> live;
  std::list<Use> uses;
  int successes = 0;
};

TEST_P(Stress, NothingOverlapsOrIsReusedEarlyAndEverythingComesBack) {
  const auto [memory, thread_count] = GetParam();
  for (unsigned seed = 1; seed <= 3 && !HasFailure(); ++seed) {
    SCOPED_TRACE(::testing::Message{} << "seed " << seed);
    start(memory, seed);
    std::vector<std::jthread> threads;
    threads.reserve(static_cast<std::size_t>(thread_count));
    for (int i = 0; i < thread_count; ++i) {
      threads.emplace_back(
          [this, steps = 2400 / thread_count, own_seed = seed * 100 + static_cast<unsigned>(i)] {
            std::mt19937 random{own_seed};
            ASSERT_OK(cu.cuCtxSetCurrent(context));
            for (int count = 0; count < steps && !HasFailure(); ++count) step(random);
          });
    }
    threads.clear();
    EXPECT_GT(std::exchange(successes, 0), 500);

    moorage_sim_clear_faults();
    for (const Block& block : std::exchange(live, {})) give(block.pointer);
    give(take(kLimit));
    EXPECT_DONE(moorage_pool_trim(pool, 0));
    EXPECT_EQ(stats().live_bytes, 0);
    EXPECT_EQ(moorage_sim_device_bytes(0) + moorage_sim_host_bytes(), 0);
    EXPECT_EQ(moorage_sim_violations(), 0) << moorage_sim_last_violation();
    moorage_sim_release_all();
  }
}

INSTANTIATE_TEST_SUITE_P(Pool, Stress,
                         ::testing::Combine(::testing::Values(MOORAGE_MEMORY_DEVICE,
                                                              MOORAGE_MEMORY_PLAIN,
                                                              MOORAGE_MEMORY_OVERFLOW),
                                            ::testing::Values(1, 4)));

}  // namespace moorage::testing
