// Random programs on lagging streams, with a failing driver, held to the native allocators' rule.
// MOORAGE_STRESS_STEPS sets the steps of each case, and MOORAGE_STRESS_SEED its seed.
#include <malloc.h>

#include <barrier>
#include <thread>

#include "memory/pool/random_program.hpp"

namespace moorage::testing {

class Stress : public PoolTest,
               public ::testing::WithParamInterface<std::tuple<moorage_memory, bool>> {
 protected:
  static constexpr std::uint64_t kLimit = 64_MiB;
  static constexpr unsigned kThreads = 3;
  static constexpr unsigned kStepsPerTurn = 100;
  static constexpr unsigned kTurnsPerRound = 20;
  static constexpr std::uint64_t kStepsPerRound =
      std::uint64_t{kThreads} * kStepsPerTurn * kTurnsPerRound;

  static std::uint64_t variable(const char* name, std::uint64_t otherwise) {
    const char* text = std::getenv(name);
    return text != nullptr ? std::stoull(text) : otherwise;
  }

  void make_world(moorage_memory memory, bool takes_turns) {
    options.host_limit_bytes = 16_MiB;
    open(kLimit, memory);
    world.pool = pool;
    world.client = client;
    world.primary = context;
    world.takes_turns = takes_turns;
    for (CUstream stream : {CUstream{}, held_stream(), held_stream()}) {
      world.streams.push_back(world.lagging(stream, context));
    }
    CUcontext peer = nullptr;
    ASSERT_OK(cu.cuDevicePrimaryCtxRetain(&peer, 1));
    ASSERT_DONE(moorage_pool_allow_peer(pool, 1));
    ASSERT_OK(cu.cuCtxSetCurrent(peer));
    world.streams.push_back(world.lagging(new_stream(), peer, 1));
    ASSERT_OK(cu.cuCtxSetCurrent(context));
  }

  /// Of every call that moorage can make.
  void set_faults(bool on, std::uint64_t seed) {
    world.has_faults = on;
    moorage_sim_clear_faults();
    if (!on) return;
    const char* const calls =
#define MOORAGE_NAME_required(name) name ","
#define MOORAGE_NAME_optional(name)
#define MOORAGE_NAME__(name)
#define ROW(symbol, since, variant, loader, ...) MOORAGE_NAME_##loader(#symbol)
#include "driver/table/entry_points.def"
#undef ROW
        "cuStreamGetCaptureInfo,cuCtxRecordEvent";
    ASSERT_EQ(moorage_sim_fail_randomly(calls, 0.01, CUDA_ERROR_UNKNOWN, seed), 0);
    ASSERT_EQ(moorage_sim_fail_randomly(
                  "cuMemCreate,cuMemAlloc,cuMemMap,cuMemSetAccess,cuMemAddressReserve", 0.02,
                  CUDA_ERROR_OUT_OF_MEMORY, seed),
              0);
  }

  /// So many live blocks that the lane takes its other way of freeing.
  std::vector<Oracle::Block> crowd_the_legacy_lane() {
    std::vector<Oracle::Block> blocks(17'000);
    for (Oracle::Block& block : blocks) {
      const std::uint64_t start = address_of(take(1));
      world.oracle.allocated(block = {start, start + 1, {world.streams.front().number}});
    }
    return blocks;
  }

  void run_threads(unsigned seed) {
    std::barrier turn{kThreads};
    const auto in_turn = [&](unsigned self, const auto& work) {
      for (unsigned whose = 0; whose < kThreads; ++whose) {
        if (whose == (world.takes_turns ? self : 0)) work();
        turn.arrive_and_wait();
      }
    };
    std::vector<std::jthread> threads;
    threads.reserve(kThreads);
    for (unsigned self = 0; self < kThreads; ++self) {
      threads.emplace_back([&, self] {
        std::optional<RandomThread> thread;
        in_turn(self, [&] { thread.emplace(world, seed * kThreads + self); });
        for (unsigned count = 0; count < kTurnsPerRound; ++count) {
          in_turn(self, [&] {
            if (self == 0 && count % 5 == 0) set_faults(count % 10 != 0, seed + count);
            thread->begin_turn();
            for (unsigned step = 0; step < kStepsPerTurn && !HasFailure(); ++step) thread->step();
            thread->end_turn();
            EXPECT_EQ(moorage_sim_violations(), 0) << moorage_sim_last_violation();
          });
        }
        in_turn(self, [&] { thread->end(); });
      });
    }
  }

  void play_round(unsigned seed) {
    SCOPED_TRACE(::testing::Message{} << "MOORAGE_STRESS_SEED=" << seed);
    std::vector<Oracle::Block> crowd;
    if (seed % 16 == 2) crowd = crowd_the_legacy_lane();
    run_threads(seed);
    set_faults(false, 0);
    EXPECT_LE(stats().peak_held_bytes, kLimit);

    for (const auto& blocks : {std::exchange(world.blocks, {}), crowd}) {
      for (const Oracle::Block& block : blocks) {
        world.oracle.freed(block);
        give(reinterpret_cast<void*>(block.start));
      }
    }
    // A graph gives up its memory only once its launches have run.
    EXPECT_OK(cu.cuCtxSynchronize());
    moorage_sim_settle();
    give(take(kLimit));
    EXPECT_DONE(moorage_pool_trim(pool, 0));
    EXPECT_EQ(stats().live_bytes + stats().waiting_bytes, 0);
    EXPECT_EQ(moorage_sim_device_bytes(0) + moorage_sim_host_bytes(), 0);
    EXPECT_EQ(moorage_sim_violations(), 0) << moorage_sim_last_violation();
  }

  World world;
};

TEST_P(Stress, NothingOverlapsOrIsReusedEarlyAndEverythingComesBack) {
  const auto [memory, takes_turns] = GetParam();
  make_world(memory, takes_turns);
  const std::uint64_t rounds =
      (variable("MOORAGE_STRESS_STEPS", 18'000) + kStepsPerRound - 1) / kStepsPerRound;
  const auto first_seed = static_cast<unsigned>(variable("MOORAGE_STRESS_SEED", 1));
  const auto heap_bytes = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
  std::size_t heap_when_warm = 0;
  for (unsigned round = 0; round < rounds && !HasFailure(); ++round) {
    play_round(first_seed + round);
    if (round <= std::max<std::uint64_t>(1, rounds / 10)) heap_when_warm = heap_bytes();
  }
  // The simulator remembers every context, which comes to some 100 bytes a round.
  EXPECT_LE(heap_bytes(), heap_when_warm + 512_KiB + rounds * 256);
  EXPECT_GT(world.allocations, rounds * kStepsPerRound / 5);
  EXPECT_EQ(world.promises_kept > 0, takes_turns);
  EXPECT_EQ(world.launches > 0, takes_turns || has_guard());
  if (std::getenv("MOORAGE_STRESS_STEPS") != nullptr) {
    std::cout << rounds * kStepsPerRound << " steps: " << world.allocations << " allocations, "
              << world.promises_kept << " of them promised, " << world.launches
              << " graph launches, " << stats().waits << " waits; host heap " << heap_when_warm
              << " bytes when warm and " << heap_bytes() << " at the end\n";
  }
}

std::string name_of_case(const ::testing::TestParamInfo<Stress::ParamType>& test) {
  const std::array modes{"device", "plain", "overflow"};
  return modes.at(std::get<0>(test.param)) +
         std::string{std::get<1>(test.param) ? "InTurn" : "AtOnce"};
}

INSTANTIATE_TEST_SUITE_P(Pool, Stress,
                         ::testing::Combine(::testing::Values(MOORAGE_MEMORY_DEVICE,
                                                              MOORAGE_MEMORY_PLAIN,
                                                              MOORAGE_MEMORY_OVERFLOW),
                                            ::testing::Bool()),
                         name_of_case);

}  // namespace moorage::testing
