#include "base/bytes.hpp"

#include <gtest/gtest.h>

namespace moorage {

TEST(Bytes, AreFormattedInTheLargestUnitThatFits) {
  EXPECT_EQ(format_bytes(1023), "1023 B");
  EXPECT_EQ(format_bytes(34080817152), "31.74 GiB");
  EXPECT_EQ(format_bytes(1_GiB - 1), "1.00 GiB");
  EXPECT_EQ(format_bytes(UINT64_MAX), "16.00 EiB");
}

}  // namespace moorage
