#include "base/text.hpp"

#include <gtest/gtest.h>

namespace moorage {

TEST(Text, PrintableKeepsLanguagesAndDisarmsControls) {
  EXPECT_EQ(printable("naïve 模型 🙂"), "naïve 模型 🙂");
  EXPECT_EQ(printable("a\x1b[2Jb\n"), "a\\x1b[2Jb\\x0a");
  EXPECT_EQ(printable("\xc2\x9b"), "\\xc2\\x9b");
  EXPECT_EQ(printable("\xff\xe6\xa8"), "\\xff\\xe6\\xa8");
  EXPECT_EQ(printable("\xed\xa0\x80"), "\\xed\\xa0\\x80");
}

TEST(Text, AUuidIsGroupedAndKeepsItsLeadingZeros) {
  constexpr std::string_view bytes{
      "\x00\x01\x7f\x80\xff\x0a\xb0\x0c\x10\x20\x03\x04\x05\x06\x07\xe8", 16};
  EXPECT_EQ(format_uuid(std::span<const char, 16>{bytes}), "00017f80-ff0a-b00c-1020-0304050607e8");
}

TEST(Text, QuoteCutsALongValueShort) {
  EXPECT_EQ(quote(std::string(5000, 'x')), "'" + std::string(300, 'x') + "...'");
}

}  // namespace moorage
