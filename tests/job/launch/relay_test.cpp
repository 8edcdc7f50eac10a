#include "job/launch/relay.hpp"

#include <gmock/gmock.h>

#include "job/launch/pipe.hpp"

namespace moorage {

class Relays : public testing::Test {
 protected:
  std::string printed() {
    EXPECT_EQ(console.flush(), 0);
    std::string text(4096, '\0');
    text.resize(static_cast<std::size_t>(
        std::max<ssize_t>(0, read(pipe.reader.get(), text.data(), text.size()))));
    return text;
  }

  Pipe pipe{Pipe::Reading::never_blocks};
  Console console{pipe.writer.get()};
  Relay first{console, 0, "[0] "};
  Relay second{console, 1, "[1] "};
};

TEST_F(Relays, KeepLinesWholeHoweverTheyArrive) {
  first.take("one ");
  second.take("other\n\nlast");
  first.take("line\r");
  first.take("\n");
  second.finish();
  EXPECT_EQ(printed(), "[1] other\n[1] \n[0] one line\n[1] last\n");
}

TEST_F(Relays, GiveEachStateOfAProgressBarALine) {
  first.take("\r10%\r60%\r   \r100%\n");
  EXPECT_EQ(printed(), "[0] 10%\n[0] 60%\n[0] 100%\n");
}

TEST_F(Relays, BreakAnEndlessLineRatherThanHoldIt) {
  for (int piece = 0; piece < 17; ++piece) first.take(std::string(65536, 'x'));
  EXPECT_TRUE(console.is_backed_up());
}

TEST(Tail, IsTheLastLinesMadeSafe) {
  Tail tail;
  for (int line = 0; line < 5000; ++line) tail.take("old\n");
  tail.take("10%\r20%\r\n\n\x1b[31mError\x1b[0m\tx\x1b]0;title\a");
  const std::vector<std::string> lines = tail.lines();
  ASSERT_EQ(lines.size(), 10);
  EXPECT_EQ(lines[8], "20%");
  EXPECT_EQ(lines[9], "Error x\\x1b]0;title\\x07");
}

}  // namespace moorage
