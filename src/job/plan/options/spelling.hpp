#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace moorage::options {

/// An option's name as the tables have it: without leading dashes, in lower case, with `-` for `_`.
[[nodiscard]] std::string plain_name(std::string_view typed);

/// The one of `names` that `typed` was probably meant to be: a near spelling, or our name for
/// another launcher's option.
[[nodiscard]] std::optional<std::string> likely_meant(std::string_view typed,
                                                      const std::vector<std::string>& names);

}  // namespace moorage::options
