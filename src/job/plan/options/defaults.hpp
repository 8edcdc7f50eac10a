#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/environment.hpp"
#include "job/plan/request.hpp"

// Options that the user keeps in a file or a variable, instead of typing them each time.

namespace moorage::options {

inline constexpr const char* kDefaultsVariable = "MOORAGE_OPTIONS";
inline constexpr const char* kConfigOption = "config";

struct Setting {
  std::string name;
  std::string value;
  std::string origin;  ///< Printable: "MOORAGE_OPTIONS", or a file and line.

  bool operator==(const Setting&) const = default;
};

struct Settings {
  OptionValues values;            ///< For `parse_request`.
  std::vector<Setting> defaults;  ///< Those of `values` that were not given, by name.
};

struct Config {
  std::vector<Setting> settings;      ///< In the file's order.
  std::vector<std::string> warnings;  ///< Printable.

  bool operator==(const Config&) const = default;
};

/// `given`, filled in from MOORAGE_OPTIONS and then from the file that either names as "config".
/// A default that `scope` does not take is left out, so that one file serves every command.
/// The file's warnings go to standard error. Throws `RequestError`.
[[nodiscard]] Settings with_defaults(OptionValues given, Scope scope,
                                     const Environment& environment);

// Each throws `RequestError` for an unknown name or a bad value, and says where it stands.

/// The options in the text of a TOML file, which messages call `file`.
[[nodiscard]] Config parse_config(std::string_view text, std::string_view file);
/// The flags in the value of MOORAGE_OPTIONS, which may include "config".
[[nodiscard]] std::vector<Setting> parse_variable(std::string_view text);

}  // namespace moorage::options
