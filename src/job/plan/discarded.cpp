#include "job/plan/discarded.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.hpp"
#include "job/plan/request.hpp"

namespace moorage {

std::string option_behind(std::string_view variable) {
  constexpr std::string_view kPrefix = "MOORAGE_";
  if (!variable.starts_with(kPrefix)) return "";
  if (variable == "MOORAGE_HOST_LIMIT_TOTAL") return "host-limit";
  std::string option = lower(variable.substr(kPrefix.size()));
  std::ranges::replace(option, '_', '-');
  return option;
}

std::vector<std::string> discarded_variables(const Environment& inherited,
                                             const EnvironmentChanges& worker) {
  // Inside a worker or a wrapped command they are an outer moorage's, and not the user's.
  if (inherited.contains("MOORAGE_DEVICE_UUID") || inherited.contains("MOORAGE_WRAP")) return {};
  std::vector<std::string> warnings;
  for (const auto& [name, planned] : worker) {
    const std::string theirs = lookup(inherited, name).value_or("");
    if (trim(theirs).empty() || planned == lower(trim(theirs))) continue;
    const std::string option = option_behind(name);
    if (std::ranges::count(request_options(), option, &Option::name) == 0) continue;
    warnings.push_back(fmt::format(
        "{}={} is discarded, because moorage sets that variable for each worker; give --{} on the "
        "command line or in MOORAGE_OPTIONS instead",
        name, quote(theirs), option));
  }
  return warnings;
}

}  // namespace moorage
