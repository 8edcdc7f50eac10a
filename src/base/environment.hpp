#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace moorage {

/// Environment variables as a value, so that decisions can be made without reading the process's.
using Environment = std::map<std::string, std::string, std::less<>>;
/// Variables to set, or to remove where there is no value.
using EnvironmentChanges = std::map<std::string, std::optional<std::string>, std::less<>>;

[[nodiscard]] Environment current_environment();
[[nodiscard]] std::optional<std::string> lookup(const Environment& environment,
                                                std::string_view name);
[[nodiscard]] Environment changed(Environment environment, const EnvironmentChanges& changes);

}  // namespace moorage
