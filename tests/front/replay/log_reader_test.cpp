#include "front/replay/log_reader.hpp"

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <random>

#include "base/error.hpp"

namespace moorage {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

constexpr std::string_view kHeader = "Thread,Time,Action,Pointer,Size,Stream\n";

/// A few bytes at a time, so that every boundary is met.
ByteSource trickle(std::string text) {
  return [text = std::move(text), at = std::size_t{0}](char* buffer, std::size_t capacity) mutable {
    const std::size_t size = text.copy(buffer, std::min(capacity, at < 1000 ? 1 + at % 7 : at), at);
    at += size;
    return size;
  };
}

std::string summary(std::string text) {
  try {
    LogReader reader{trickle(std::move(text))};
    std::string result;
    while (const auto step = reader.next()) {
      result += fmt::format("{}:{}@{} ", step->slot, step->bytes, step->stream);
    }
    for (const std::string& warning : reader.warnings()) result += warning;
    return result;
  } catch (const RequestError& error) {
    return std::string{"refused: "} + error.what();
  }
}

std::string log_of(std::string_view rows) { return std::string{kHeader}.append(rows); }

}  // namespace

TEST(LogReader, ReadsALogHoweverItWasSaved) {
  const std::vector<std::vector<std::string>> rows{
      {"Thread", "Time", "Action", "Pointer", "Size", "Stream"},
      {"1", "00:00:00.1", "allocate", "0x7f00", "1234567", "0x0"},
      {"1", "00:00:00.2", "allocate", "0x7e00", "8", "0x55aa"},
      {"1", "00:00:00.3", "allocate", "(nil)", "0", "0"},
      {"2", "00:00:00.4", "free", "0x7f00", "1234567", "0"},
      {"1", "00:00:00.5", "allocate", "0x7f00", "9", "0x55aa"}};
  std::mt19937 random{8};
  const auto one_of = [&](std::initializer_list<std::string_view> choices) {
    return std::string{choices.begin()[random() % choices.size()]};
  };
  for (int trial = 0; trial < 300; ++trial) {
    const std::string separator = one_of({",", ";", "\t"});
    const std::string ending = one_of({"\n", "\r\n", "\r"});
    const std::string quotes = one_of({"", "\""});
    const bool shouts = random() % 2 == 0;
    std::string text = one_of({"", "sep=;\n", "Last night's run\n\n"});
    for (const auto& row : rows) {
      for (std::string cell : row) {
        if (cell == "1234567" && !quotes.empty())
          cell = one_of({"1,234,567", "1.234.567,00", "1 234 567"});
        if (shouts)
          std::ranges::transform(cell, cell.begin(),
                                 [](char c) { return static_cast<char>(std::toupper(c)); });
        text += fmt::format("{0}{1}{0}{2}{3}", quotes, cell, one_of({"", " "}), separator);
      }
      text += ending;
      if (random() % 4 == 0) text += separator + ending;
    }
    if (trial % 3 == 1) text.insert(0, "\xEF\xBB\xBF");
    if (trial % 3 == 2) {
      std::string wide = "\xFF\xFE";
      for (const char c : text) wide += {c, '\0'};
      text = wide;
    }
    ASSERT_EQ(summary(text), "0:1234567@0 1:8@1 0:0@0 0:9@1 ") << text;
  }
}

TEST(LogReader, NamesTheLineAndValueOfADamagedRow) {
  EXPECT_THAT(summary(log_of("\r\n1,0,allocate,0x10,1.54E+08,0\n")),
              HasSubstr("line 3: Size is '1.54E+08'"));
  EXPECT_THAT(summary(log_of("1,0,allocate,0x10,1.5,0\n")), HasSubstr("line 2: Size is '1.5'"));
  EXPECT_THAT(summary(log_of("1,0,allocate,seven,1,0\n")), HasSubstr("line 2: Pointer is 'seven'"));
  EXPECT_THAT(summary(log_of("1,0,\x1b[2J,0x10,1,0\n")), HasSubstr("line 2: Action is '\\x1b[2J'"));
  EXPECT_THAT(summary(log_of("1,0,allocate\n")), HasSubstr("line 2: the row is"));
  EXPECT_THAT(summary(log_of("1,0,allocate,0x10,1,0\n1,0,allocate,0x10,1,0\n")),
              HasSubstr("still allocated from line 2"));
  EXPECT_THAT(summary("a,b,c\n1,2,3\n"), HasSubstr("no header names Action"));
  EXPECT_THAT(summary(std::string(LineReader::kLongestLine + 1, 'x')),
              HasSubstr("line 1 is longer"));
}

TEST(LogReader, SaysWhatItLeftOut) {
  EXPECT_THAT(summary(log_of("1,0,free,0x10,1,0\n")), HasSubstr("never allocated: 1"));
  EXPECT_THAT(summary(log_of("1,0,allocate failure,(nil),5,0\n")),
              HasSubstr("failed when the log was made: 1"));
  EXPECT_EQ(summary(log_of("1,0,allocate,0x10,5,0\n1,0,allocate,0x20,12")),
            "0:5@0 left out line 3, which is cut short");
}

TEST(LineReader, KeepsALastLineThatHasNoEnding) {
  LineReader reader{trickle("a\r\n\rb")};
  std::vector<std::string> lines;
  while (const auto line = reader.next()) lines.emplace_back(*line);
  EXPECT_THAT(lines, ElementsAre("a", "", "b"));
}

}  // namespace moorage
