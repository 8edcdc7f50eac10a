#include "job/plan/options/choices.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/text.hpp"

namespace moorage::options {
namespace {

bool accepts(const Option& option, std::string_view word) {
  try {
    Request scratch;
    option.read(scratch, word);
    return true;
  } catch (const RequestError&) {
    return false;
  }
}

}  // namespace

std::vector<std::string> choices_of(const Option& option) {
  if (option.value.empty() || accepts(option, "anything")) return {};
  std::string words = std::string{option.value} + ',' + std::string{option.help};
  std::ranges::replace_if(words, [](char letter) { return letter < 'a' || letter > 'z'; }, ',');
  std::vector<std::string> choices;
  for (std::string& word : split_list(words)) {
    if (std::ranges::count(choices, word) > 0 || !accepts(option, word)) continue;
    choices.push_back(std::move(word));
  }
  return choices;
}

}  // namespace moorage::options
