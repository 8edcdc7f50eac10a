// Processes that allocate, borrow, stop and are killed at random. Sizes are in MiB, on a GPU of 32.
#include <fmt/core.h>

#include "memory/sharing/own_card.hpp"
#include "memory/sharing/program.hpp"

namespace moorage::testing {
namespace {

using namespace std::chrono_literals;

std::string accounts_of(const Tenant& it) {
  const moorage_stats stats = Tenant::stats();
  return fmt::format("{} live of a peak of {}, {} held, {} on the host, {} promised, {} borrowed",
                     it.live(), it.own_peak, stats.held_bytes / 1_MiB, stats.host_bytes / 1_MiB,
                     peers::own_card(0).loans().promised() / 1_MiB, stats.borrowed_bytes / 1_MiB);
}

/// Random steps. Gives the requests that were served from memory which the program had held before.
std::uint64_t wander(Tenant& it, bool host_is_ample) {
  std::uint64_t served_again = 0;
  for (int step = 0; step < 12; ++step) {
    const std::uint64_t roll = it.random() % 100;
    if (roll < 3) {
      peers::trim_pool(Tenant::pool());
      it.own_peak = it.live();
    } else if (it.blocks() == 3 || (it.blocks() > 0 && roll < 50)) {
      it.free(it.random() % it.blocks());
    } else {
      const std::uint64_t mib = 2 + 2 * (it.random() % 3);
      const bool is_due = it.live() + mib <= it.own_peak;
      const std::string before = accounts_of(it);
      const bool is_served = it.take(mib);
      if (is_due && !is_served) {
        throw Error{fmt::format("it was refused {} MiB that its cache had held: {}, and then {}",
                                mib, before, accounts_of(it))};
      }
      served_again += is_due ? 1 : 0;
      // Only an ample host can keep what was borrowed for it too.
      const bool counts =
          (host_is_ample || Tenant::stats().borrowed_bytes == 0) && Tenant::stats().host_bytes == 0;
      if (counts) it.own_peak = std::max(it.own_peak, it.live());
    }
  }
  it.check();
  return served_again;
}

class EightPrograms : public SharedGpu, public ::testing::WithParamInterface<bool> {};

/// SHARING_SEED and SHARING_ROUNDS give other runs. The seed does not fix how they interleave.
TEST_P(EightPrograms, NoneIsRefusedWhatItsCacheHadHeldAndEveryByteSurvives) {
  const auto setting = [](const char* name, std::uint64_t usual) {
    return std::getenv(name) != nullptr ? std::stoull(std::getenv(name)) : usual;
  };
  const bool is_ample = GetParam();
  std::mt19937_64 random{setting("SHARING_SEED", 1)};
  const auto newcomer = [&] {
    auto one = start(is_ample && random() % 4 == 0 ? "overflow" : "device", is_ample ? 1024 : 24);
    (*one)([seed = random()](Tenant& it) {
      it.random.seed(seed);
      // To take a slow program for a stopped one must be harmless too.
      peers::timeouts.silence = 150ms;
      peers::timeouts.taking = 100ms;
      peers::timeouts.idle_pages = peers::timeouts.recall = 1s;
    });
    return one;
  };
  std::vector<std::unique_ptr<Program>> programs(8);
  std::ranges::generate(programs, newcomer);
  // So that there is a loan to recall, however the rest goes.
  ASSERT_TRUE(programs[0]->cache(20) && programs[1]->cache(12));
  (*programs[0])([](Tenant& it) { it.own_peak = 20; });
  ASSERT_TRUE(eventually([&] { return programs[2]->take(6); }));

  std::uint64_t served_again = 0;
  for (std::uint64_t round = setting("SHARING_ROUNDS", 5); round > 0; --round) {
    std::ranges::shuffle(programs, random);
    for (const auto& one : programs) one->begin([=](Tenant& it) { return wander(it, is_ample); });
    std::this_thread::sleep_for(std::chrono::milliseconds{random() % 50});
    programs[0]->stop();
    std::this_thread::sleep_for(std::chrono::milliseconds{random() % 50});
    programs[1]->kill();
    for (std::size_t at = 2; at < programs.size(); ++at) served_again += programs[at]->answer();
    programs[0]->resume();
    served_again += programs[0]->answer();
    programs[1] = newcomer();
  }
  for (const auto& one : programs) one->check();
  EXPECT_GT(served_again, 0U);
}

INSTANTIATE_TEST_SUITE_P(Host, EightPrograms, ::testing::Bool(),
                         [](const auto& host) { return host.param ? "ample" : "tight"; });

}  // namespace
}  // namespace moorage::testing
