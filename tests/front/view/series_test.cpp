#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "front/view/chart.hpp"
#include "front/view/run.hpp"

namespace moorage::view {
namespace {

TEST(Series, ThinningKeepsSpikesAndTheLevelOfAnIdleStretch) {
  std::mt19937 random{1};
  Series series;
  for (int turn = 0; turn < 20'000; ++turn) {
    const std::uint64_t live = turn == 777 ? 5000 : turn == 9999 ? 3 : 100 + random() % 100;
    series.add({turn < 10'000 ? turn : turn + 50'000.0, {.live_bytes = live}});
  }
  const std::vector<Sample>& kept = series.samples();
  EXPECT_LE(kept.size(), Series::kMostSamples);
  EXPECT_TRUE(std::ranges::is_sorted(kept, {}, &Sample::time));
  const auto live_at = [&](double time) {
    return std::prev(std::ranges::upper_bound(kept, time, {}, &Sample::time))->pool.live_bytes;
  };
  EXPECT_EQ(live_at(777), 5000U);
  EXPECT_EQ(live_at(30'000), 3U);
  EXPECT_EQ(series.peak_time(), 777);
}

TEST(Series, AClockThatStepsBackDoesNotReorderSamples) {
  Series series;
  series.add({10, {}});
  series.add({4, {}});
  EXPECT_EQ(series.samples().back().time, 10);
}

TEST(Series, AFailureThatIsCountedBeforeItsMessageIsOneMoment) {
  Series series;
  series.add({1, {.failures = 1}});
  series.add({1, {.failures = 1}}, "no room");
  series.add({2, {.failures = 1}});
  ASSERT_EQ(series.shortages().size(), 1U);
  EXPECT_EQ(series.shortages().front().message, "no room");
}

TEST(Seconds, AreWrittenInTheTwoLargestUnits) {
  EXPECT_EQ(format_seconds(2.5), "2.5 s");
  EXPECT_EQ(format_seconds(59.99), "1 min");
  EXPECT_EQ(format_seconds(250), "4 min 10 s");
  EXPECT_EQ(format_seconds(47'100), "13 h 5 min");
}

}  // namespace
}  // namespace moorage::view
