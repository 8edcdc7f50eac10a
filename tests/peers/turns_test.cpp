#include "peers/turns.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "base/bytes.hpp"

namespace moorage::peers {
namespace {

using namespace std::chrono_literals;

TEST(Turns, AnIdleProgramGivesAllButItsPoolSize) {
  const Errand errand{.can_page = true, .bytes = 50_GiB, .held = 60_GiB};
  EXPECT_EQ(bytes_to_give(errand, {.held = 20_GiB, .kept = 4_GiB}, true), 16_GiB);
  EXPECT_EQ(bytes_to_give(errand, {.held = 20_GiB, .kept = 4_GiB}, false), 0U);
}

TEST(Turns, ABusyProgramGivesAllThatIsWantedToOneThatWouldFail) {
  EXPECT_EQ(bytes_to_give({.bytes = 8_GiB, .held = 60_GiB}, {.held = 10_GiB}, false), 8_GiB);
}

TEST(Turns, BusyProgramsSettleOnFairSharesFromAnyStart) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random{seed};
    std::vector<std::uint64_t> held(2 + random() % 7);
    std::vector<std::uint64_t> wanted;
    for (std::uint64_t& bytes : held) {
      wanted.push_back(random() % 80_GiB);
      bytes = random() % (wanted.back() + 1);
    }
    const auto all_ask = [&] {
      std::uint64_t moved = 0;
      for (std::size_t asker = 0; asker < held.size(); ++asker) {
        for (std::uint64_t& lender : held) {
          const Errand errand{
              .can_page = true, .bytes = wanted[asker] - held[asker], .held = held[asker]};
          const std::uint64_t bytes = bytes_to_give(errand, {.held = lender}, false);
          lender -= bytes;
          held[asker] += bytes;
          moved += bytes;
        }
      }
      return moved;
    };
    for (int round = 0; all_ask() > 0; ++round) ASSERT_LT(round, 10);
    for (std::size_t one = 0; one < held.size(); ++one) {
      EXPECT_TRUE(held[one] == wanted[one] || held[one] >= std::ranges::max(held) / 8 * 7);
    }
  }
}

TEST(Rhythm, AfterAClashOnlyALongPauseEndsATurn) {
  const Clock::time_point start{1h};
  Rhythm rhythm{start};
  EXPECT_FALSE(rhythm.is_idle(start + 10ms));
  EXPECT_TRUE(rhythm.is_idle(start + 100ms));
  rhythm.clashed(start);
  EXPECT_FALSE(rhythm.is_idle(start + 1s));
  EXPECT_TRUE(rhythm.is_idle(start + 2s));
  rhythm.worked(start + 10s);
  EXPECT_TRUE(rhythm.is_idle(start + 10s + 100ms));
}

TEST(Rhythm, AProgramThatKeepsClashingIsSeldomTakenForIdle) {
  Clock::time_point now{1h};
  Rhythm rhythm{now};
  int swaps = 0;
  for (int second = 0; second < 3600; ++second, now += 1s) {
    rhythm.worked(now);
    if (!rhythm.is_idle(now + 200ms)) continue;
    ++swaps;
    rhythm.clashed(now + 300ms);
  }
  EXPECT_LT(swaps, 40);
}

TEST(Rhythm, ACacheIsNeededOnlyUntilALongPause) {
  const Clock::time_point start{1h};
  Rhythm rhythm{start};
  rhythm.was_short(start);
  rhythm.worked(start + 1s);
  EXPECT_TRUE(rhythm.needs_its_cache());
  rhythm.worked(start + 5s);
  EXPECT_FALSE(rhythm.needs_its_cache());
}

}  // namespace
}  // namespace moorage::peers
