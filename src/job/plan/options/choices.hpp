#pragma once

#include <string>
#include <vector>

#include "job/plan/request.hpp"

namespace moorage::options {

/// The words that an option accepts as its value, if it accepts only a few. They are found by
/// trying the words of its help on its own reader, so there is no second list to keep in step.
[[nodiscard]] std::vector<std::string> choices_of(const Option& option);

}  // namespace moorage::options
