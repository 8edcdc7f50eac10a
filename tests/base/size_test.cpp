#include "base/size.hpp"

#include <gmock/gmock.h>

#include "base/bytes.hpp"
#include "base/error.hpp"

namespace moorage {

TEST(Size, ReadsUnitsCountsAndShares) {
  const std::pair<const char*, std::uint64_t> cases[] = {{"24GiB", 24_GiB},
                                                         {" 24 gb ", 24'000'000'000},
                                                         {"1.5Mi", 1536_KiB},
                                                         {"2k", 2000},
                                                         {"1e9", 1'000'000'000},
                                                         {"1B", 1},
                                                         {"2", 2},
                                                         {"0", 0},
                                                         {"0.7", 7000},
                                                         {"50%", 5000},
                                                         {"12.5 %", 1250},
                                                         {"1.0", 10'000},
                                                         {"100%", 10'000},
                                                         {".25", 2500},
                                                         {"1%", 100}};
  for (const auto& [text, bytes] : cases) EXPECT_EQ(Size::parse(text).of(10'000), bytes) << text;
}

TEST(Size, AShareOfAnUnknownWholeIsUnknown) {
  EXPECT_EQ(Size::parse("0.5").of(std::nullopt), std::nullopt);
  EXPECT_EQ(Size::parse("1KiB").of(std::nullopt), 1024);
}

TEST(Size, RefusesWhatIsMalformedOrAmbiguousByName) {
  for (const std::string text : {"1", "1.5", "GB", "", "-1GB", "-0", "1,000", "101%", "nan", "inf",
                                 "1e99", "1e99999", "5 parsecs", "2GiBB", "0x10", "auto"}) {
    EXPECT_THAT([&] { (void)Size::parse(text); },
                testing::ThrowsMessage<RequestError>(testing::HasSubstr("'" + text + "'")));
  }
}

}  // namespace moorage
