#include "base/id_set.hpp"

#include <gtest/gtest.h>

#include "base/error.hpp"

namespace moorage {

TEST(IdSet, IsWrittenInItsShortestForm) {
  EXPECT_EQ(IdSet::parse(" 7, 0 - 2,1,3 ,64-65,\n").str(), "0-3,7,64-65");
  EXPECT_EQ(IdSet::parse("").str(), "");
}

TEST(IdSet, TakesRangesThatOverlapAnyNumberOfTimes) {
  std::string text = "9-16383,3-5,4,2-4";
  for (int repeat = 0; repeat < 50'000; ++repeat) text += ",10-16383";
  EXPECT_EQ(IdSet::parse(text).str(), "2-5,9-16383");
}

TEST(IdSet, MasksHoldSixtyFourToAWord) {
  const IdSet set{0, 63, 130};
  EXPECT_EQ(set.mask(), (std::vector<unsigned long>{1UL | 1UL << 63, 0, 4}));
  EXPECT_EQ(IdSet::from_mask(set.mask()), set);
}

TEST(IdSet, RefusesWhatIsNotAList) {
  for (const char* text : {"3-1", "-1", "1-", "1-2-3", "x", "0 1", "0-4000000000", "16384"}) {
    EXPECT_THROW((void)IdSet::parse(text), RequestError) << text;
  }
}

}  // namespace moorage
