#include "front/cli/origins.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.hpp"
#include "base/text.hpp"
#include "front/cli/printing.hpp"

namespace moorage::cli {
namespace {

std::string origin_of(const std::string& name, const Arguments& arguments) {
  const auto found = std::ranges::find(arguments.defaults, name, &options::Setting::name);
  return found == arguments.defaults.end() ? "command line" : found->origin;
}

}  // namespace

std::string origins_table(const Arguments& arguments) {
  if (arguments.defaults.empty()) return "";
  std::vector<Row> rows{{"OPTION", "VALUE", "FROM"}};
  for (const auto& [name, value] : arguments.options) {
    rows.push_back({"--" + name, printable(value), origin_of(name, arguments)});
  }
  return '\n' + format_table(rows);
}

std::string with_origins(const std::string& json, const Arguments& arguments) {
  if (arguments.defaults.empty()) return json;
  auto plan = nlohmann::ordered_json::parse(json);
  for (const auto& [name, value] : arguments.options) {
    plan["origins"][name] = {{"value", printable(value)}, {"from", origin_of(name, arguments)}};
  }
  return plan.dump(2);
}

std::string with_origins_named(const std::string& message, const Arguments& arguments) {
  std::vector<std::string> origins;
  for (const options::Setting& setting : arguments.defaults) {
    const auto mentioned = [&](const std::string& word) {
      return message.find(quote(word)) != std::string::npos;
    };
    if (message.find("--" + setting.name) != std::string::npos ||
        std::ranges::any_of(split_list(setting.value), mentioned)) {
      origins.push_back(fmt::format("--{} is from {}", setting.name, setting.origin));
    }
  }
  return origins.empty() ? message : fmt::format("{} ({})", message, join(origins, "; "));
}

std::optional<std::string> commons_of(const Arguments& arguments) {
  std::optional<std::string> text = arguments.value("commons");
  try {
    if (!text) {
      text = lookup(options::with_defaults({}, Scope::worker, current_environment()).values,
                    "commons");
    }
  } catch (const RequestError& error) {
    warn({error.what()});
  }
  return text ? parse_request({{"commons", *text}}).commons : std::nullopt;
}

}  // namespace moorage::cli
