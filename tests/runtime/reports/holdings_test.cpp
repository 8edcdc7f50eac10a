#include "runtime/reports/holdings.hpp"

#include <gmock/gmock.h>

#include <deque>
#include <random>

namespace moorage::lines {
namespace {

Stack at_line(const std::string& place, const std::string& caller = "main") {
  return {{caller, place}, place};
}

TEST(Holdings, AgreesWithCopyingEverythingAtEachPeak) {
  std::mt19937 random{1};
  Holdings holdings;
  std::map<std::uint64_t, std::pair<std::string, std::uint64_t>> blocks;
  std::map<std::string, std::uint64_t> live;
  std::map<std::string, std::uint64_t> at_peak;
  std::uint64_t total = 0;
  std::uint64_t peak = 0;
  for (int turn = 0; turn < 3000; ++turn) {
    const std::uint64_t address = random() % 60;
    if (const auto block = blocks.extract(address)) {
      holdings.freed(address);
      live[block.mapped().first] -= block.mapped().second;
      total -= block.mapped().second;
    } else {
      const std::string place = "line " + std::to_string(random() % 7);
      const std::uint64_t bytes = 1 + random() % 1000;
      holdings.allocated(address, bytes,
                         holdings.intern(at_line(place, turn % 2 == 0 ? "a" : "b")));
      blocks[address] = {place, bytes};
      live[place] += bytes;
      total += bytes;
      if (total > peak) std::tie(peak, at_peak) = std::pair{total, live};
    }
    if (turn % 10 != 0) continue;
    const status::Profile profile = holdings.profile();
    for (const status::LineBytes& line : profile.lines) {
      ASSERT_EQ(line.live_bytes, live[line.place]) << turn;
      ASSERT_EQ(line.at_peak_bytes, at_peak[line.place]) << turn;
    }
    std::pair<std::uint64_t, std::uint64_t> sums;
    for (const status::StackBytes& stack : profile.stacks) {
      sums = {sums.first + stack.live_bytes, sums.second + stack.at_peak_bytes};
    }
    ASSERT_EQ(sums, std::pair(total, peak)) << turn;
  }
}

TEST(Holdings, OnlyALeakKeepsGrowingHoweverLongTheRun) {
  for (const std::uint64_t steps : {40U, 333U, 5000U}) {
    Holdings holdings;
    std::uint64_t next = 0;
    const auto take = [&](const char* place, std::uint64_t bytes) {
      holdings.allocated(++next, bytes, holdings.intern(at_line(place)));
      return next;
    };
    for (int layer = 0; layer < 50; ++layer) take("weights", 1 << 20);
    std::deque<std::uint64_t> cache;
    std::uint64_t history = take("concatenation", 1);
    for (std::uint64_t step = 0; step < steps; ++step) {
      const std::uint64_t batch = take("batch", 1000 + step);
      take("leak", 8);
      holdings.freed(std::exchange(history, take("concatenation", step + 2)));
      cache.push_back(take("cache", 100));
      if (cache.size() > steps / 4) {
        holdings.freed(cache.front());
        cache.pop_front();
      }
      holdings.freed(batch);
    }
    std::vector<std::string> growing;
    for (const status::LineBytes& line : holdings.profile().lines) {
      if (line.growth_bytes > 0) growing.push_back(line.place);
    }
    EXPECT_THAT(growing, testing::ElementsAre("leak", "concatenation")) << steps;
  }
}

TEST(Holdings, EndlessNewStacksLoseTheirNamesButNoBytes) {
  Holdings holdings;
  const std::uint64_t count = 2 * Holdings::kMostStacks + 500;
  for (std::uint64_t block = 0; block < count; ++block) {
    holdings.allocated(block, 1, holdings.intern(at_line(std::to_string(block))));
  }
  EXPECT_EQ(holdings.largest_lines(1).front(), (status::LibraryBytes{"(others)", 500}));
  const status::Profile profile = holdings.profile();
  EXPECT_EQ(profile.lines.size(), status::Profile::kMostLines);
  ASSERT_EQ(profile.stacks.size(), status::Profile::kMostStacks);
  EXPECT_EQ(profile.stacks.back().live_bytes, count - 500 - (profile.stacks.size() - 2));
}

}  // namespace
}  // namespace moorage::lines
