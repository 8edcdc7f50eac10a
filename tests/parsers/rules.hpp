#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace moorage {

/// What must hold of one parser, whatever its input.
struct ParserRules {
  std::string name;
  /// Returns whether the input was accepted. Throws `std::logic_error` if a rule is broken.
  bool (*try_input)(std::string_view input);
  std::vector<std::string> seeds;  ///< Inputs that it accepts.
};

[[nodiscard]] const std::vector<ParserRules>& parser_rules();

}  // namespace moorage
