#include "job/plan/options/defaults.hpp"

#include <fmt/core.h>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <cerrno>
#include <fstream>
#include <sstream>
#include <system_error>

#include "base/bytes.hpp"
#include "base/error.hpp"
#include "base/text.hpp"
#include "job/plan/options/spelling.hpp"

namespace moorage::options {
namespace {

constexpr std::size_t longest_text = 64_KiB;

[[noreturn]] void refuse(std::string_view origin, std::string_view fault) {
  throw RequestError{fmt::format("{}: {}", origin, fault)};
}

const Option* find_option(std::string_view name) {
  const auto all = request_options();
  const auto found = std::ranges::find(all, name, &Option::name);
  return found == all.end() ? nullptr : &*found;
}

[[noreturn]] void refuse_name(std::string_view origin, std::string_view typed,
                              std::string_view dashes) {
  std::vector<std::string> names;
  for (const Option& option : request_options()) names.emplace_back(option.name);
  const auto meant = likely_meant(typed, names);
  refuse(origin, fmt::format("{} is not an option; {}", quote(typed),
                             meant ? fmt::format("did you mean {}{}?", dashes, *meant)
                                   : "`moorage run --help` lists them"));
}

/// Checked here, because only here is it known where the value stands.
void check_value(const Setting& setting) try {
  if (setting.value.find('\0') != std::string::npos) {
    throw RequestError{quote(setting.value) + " holds a NUL; remove it"};
  }
  Request scratch;
  if (const Option* option = find_option(setting.name)) option->read(scratch, setting.value);
} catch (const RequestError& error) {
  refuse(setting.origin, fmt::format("{}: {}", setting.name, error.what()));
}

/// One `key = value` of a file, on one line and without comments.
struct Entry {
  std::string text;
  std::string origin;
};

/// CLI11 numbers no lines, cuts a string at a `#` and reads an unclosed quote as if it were closed.
/// So it is given one whole entry at a time.
std::vector<Entry> entries_in(std::string_view text, std::string_view file) {
  std::vector<Entry> entries;
  bool in_list = false;
  std::size_t number = 0;
  const char line_end = text.find('\n') == std::string_view::npos ? '\r' : '\n';
  for (const std::string_view line : split(text, line_end)) {
    const std::string origin = fmt::format("{}:{}", file, ++number);
    const bool continues = in_list;
    char open_quote = 0;
    std::size_t end = 0;
    for (; end < line.size() && (open_quote != 0 || line[end] != '#'); ++end) {
      const char letter = line[end];
      if (open_quote == '"' && letter == '\\') {
        refuse(origin, "escapes are not read; put the value in single quotes");
      }
      if (letter == open_quote) {
        open_quote = 0;
        if (line.find_first_of("\"'", end + 1) == end + 1) {
          refuse(origin, "a quote follows a quote; write the value as \"text\", on one line");
        }
      } else if (open_quote == 0 && (letter == '"' || letter == '\'')) {
        open_quote = letter;
      } else if (open_quote == 0 && (letter == '[' || letter == ']')) {
        in_list = letter == '[';
      }
    }
    if (open_quote != 0) refuse(origin, fmt::format("a quote is not closed; add {}", open_quote));
    const std::string_view content = trim(line.substr(0, end));
    if (continues) {
      entries.back().text += content;
    } else if (!content.empty()) {
      entries.push_back({std::string{content}, origin});
    }
  }
  if (in_list) refuse(entries.back().origin, "a list is not closed; add ]");
  return entries;
}

Setting read_entry(const Entry& entry) {
  if (entry.text.starts_with('[')) {
    refuse(entry.origin, quote(entry.text) + " begins a table; remove it, and keep its options");
  }
  CLI::ConfigTOML toml;
  toml.comment('\n');
  std::istringstream stream{entry.text};
  const std::vector<CLI::ConfigItem> items = toml.from_config(stream);
  const std::size_t equals = entry.text.find('=');
  if (items.size() != 1 || equals == std::string::npos) {
    refuse(entry.origin, quote(entry.text) + " is not like `pool-limit = \"24GiB\"`; write it so");
  }
  const CLI::ConfigItem& item = items.front();
  const std::string name = plain_name(item.fullname());
  if (find_option(name) == nullptr) refuse_name(entry.origin, item.fullname(), "");

  const std::string_view written = trim(std::string_view{entry.text}.substr(equals + 1));
  if (written.empty()) refuse(entry.origin, name + " has no value; give one or remove the line");
  if (written.starts_with('[') && !written.ends_with(']')) {
    refuse(entry.origin, "something follows the list; give each option a line of its own");
  }
  if (item.inputs.size() > 1 && !written.starts_with('[')) {
    refuse(entry.origin, quote(written) + " is several words; put it in quotes, or a list in [ ]");
  }
  std::vector<std::string> words;
  words.reserve(item.inputs.size());
  for (const std::string& word : item.inputs) words.emplace_back(trim(word));
  return {name, words.empty() && name == "share" ? "none" : join(words, ","), entry.origin};
}

std::string read_config(const std::string& path) {
  std::ifstream file{path};
  std::string text(longest_text + 1, '\0');
  if (!file || file.read(text.data(), std::ssize(text)).bad()) {
    throw RequestError{fmt::format("cannot read {}: {}; give --config the path of a TOML file",
                                   quote(path), std::generic_category().message(errno))};
  }
  text.resize(static_cast<std::size_t>(file.gcount()));
  return text;
}

}  // namespace

std::vector<Setting> parse_config(std::string_view text, std::string_view file) {
  const std::string name = printable(file);
  if (text.size() > longest_text) {
    refuse(name, fmt::format("it is over {}; give a file of options", format_bytes(longest_text)));
  }
  if (text.find('\0') != std::string_view::npos) refuse(name, "it is not UTF-8; save it as that");
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  std::vector<Setting> settings;
  for (const Entry& entry : entries_in(text, name)) {
    Setting setting = read_entry(entry);
    const auto earlier = std::ranges::find(settings, setting.name, &Setting::name);
    if (earlier != settings.end()) {
      refuse(entry.origin,
             fmt::format("{} is also set at {}; remove one", setting.name, earlier->origin));
    }
    check_value(setting);
    settings.push_back(std::move(setting));
  }
  return settings;
}

std::vector<Setting> parse_variable(std::string_view text) {
  if (text.size() > longest_text) {
    refuse(defaults_variable, fmt::format("it is over {}; shorten it", format_bytes(longest_text)));
  }
  OptionValues values;
  CLI::App parser;
  parser.set_help_flag();
  parser.allow_extras();
  const auto add = [&](const std::string& name, bool is_switch) {
    if (is_switch) {
      parser.add_flag_function("--" + name, [&values, name](std::int64_t count) {
        values[name] = count > 0 ? "true" : "false";
      });
      return;
    }
    const auto keep = [&values, name](const std::string& value) { values[name] = value; };
    parser.add_option_function<std::string>("--" + name, keep)->take_last();
  };
  add(config_option, false);
  for (const Option& option : request_options())
    add(std::string{option.name}, option.value.empty());
  try {
    parser.parse(std::string{text});
  } catch (const CLI::Error& error) {
    refuse(defaults_variable,
           fmt::format("{}; write flags as on the command line",
                       printable(std::string_view{error.what()}.substr(0, 200))));
  }
  for (const std::string& word : parser.remaining()) {
    refuse_name(defaults_variable, word.substr(0, word.find('=')), "--");
  }
  std::vector<Setting> settings;
  for (const auto& [name, value] : values) {
    if (value.starts_with("--")) {
      refuse(defaults_variable, fmt::format("--{} has no value; give one or leave it out", name));
    }
    check_value(settings.emplace_back(Setting{name, value, defaults_variable}));
  }
  return settings;
}

Settings with_defaults(OptionValues given, Scope scope, const Environment& environment) {
  std::vector<Setting> defaults;
  if (const auto text = lookup(environment, defaults_variable)) defaults = parse_variable(*text);
  const auto named = std::ranges::find(defaults, config_option, &Setting::name);
  if (named != defaults.end()) given.try_emplace(config_option, named->value);
  if (const auto path = given.extract(config_option)) {
    std::ranges::move(parse_config(read_config(path.mapped()), path.mapped()),
                      std::back_inserter(defaults));
  }
  Settings settings{.values = std::move(given)};
  for (Setting& setting : defaults) {
    const Option* option = find_option(setting.name);
    if (option == nullptr || option->scope > scope) continue;
    if (!settings.values.try_emplace(setting.name, setting.value).second) continue;
    settings.defaults.push_back(std::move(setting));
  }
  std::ranges::sort(settings.defaults, {}, &Setting::name);
  return settings;
}

}  // namespace moorage::options
