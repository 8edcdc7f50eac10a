#include <gtest/gtest.h>

#include <array>
#include <random>

#include "parsers/rules.hpp"

namespace moorage {
namespace {

std::string mutated(std::string text, std::mt19937& random) {
  static constexpr std::array pieces{
      "0",       "7",         "-",    ",",        ".",    " ", "%", "\"",   "\n",
      "\r",      "\x1b[2J",   "\xff", "<script>", "e400", "[", "{", "null", "18446744073709551615",
      "\\u001b", "\\u003cimg"};
  for (auto edits = 1 + random() % 2; edits > 0; --edits) {
    const std::size_t at = random() % (text.size() + 1);
    const std::size_t length = random() % 4;
    if (random() % 4 == 0) {
      text.insert(at, text.substr(random() % (text.size() + 1), length * 8));
    } else {
      text.replace(at, length, random() % 4 == 0 ? "" : pieces.at(random() % pieces.size()));
    }
  }
  return text;
}

class Parser : public testing::TestWithParam<std::size_t> {};

TEST_P(Parser, KeepsItsRulesOnMutatedInput) {
  const ParserRules& rules = parser_rules().at(GetParam());
  for (const std::string& seed : rules.seeds) ASSERT_TRUE(rules.try_input(seed)) << seed;

  std::mt19937 random{1};
  const unsigned tries = rules.seeds.front().size() < 200 ? 1000 : 100;
  unsigned accepted = 0;
  for (unsigned turn = 0; turn < tries; ++turn) {
    const std::string input = mutated(rules.seeds[turn % rules.seeds.size()], random);
    ASSERT_NO_THROW(accepted += rules.try_input(input) ? 1 : 0) << testing::PrintToString(input);
  }
  // Both ways through the parser were tried.
  EXPECT_GT(accepted, 0U);
  EXPECT_LT(accepted, tries);
}

INSTANTIATE_TEST_SUITE_P(Each, Parser, testing::Range<std::size_t>(0, parser_rules().size()),
                         [](const auto& each) { return parser_rules()[each.param].name; });

}  // namespace
}  // namespace moorage
