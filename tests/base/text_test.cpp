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

TEST(Text, QuoteCutsALongValueShort) {
  EXPECT_EQ(quote(std::string(5000, 'x')), "'" + std::string(300, 'x') + "...'");
}

}  // namespace moorage
