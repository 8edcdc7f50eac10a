#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>

#include "base/text.hpp"
#include "cli/command.hpp"
#include "cli/printing.hpp"
#include "launch/process.hpp"

namespace moorage::cli {
namespace {

std::vector<Subcommand> subcommands() {
  return {
      devices_command(),      //
      plan_command(),         //
      run_command(),          //
      exec_command(),         //
      doctor_command(),       //
      dask_worker_command(),  //
      simulate_command(),     //
      top_command(),          //
      report_command(),       //
      replay_command(),       //
  };
}

class HelpFormat : public CLI::Formatter {
 public:
  explicit HelpFormat(std::string usage) : usage_{std::move(usage)} { column_width(30); }
  std::string make_usage(const CLI::App* /*app*/, std::string /*name*/) const override {
    return "\nUsage: moorage " + usage_ + "\n";
  }

 private:
  std::string usage_;
};

void add_flag(CLI::App& parser, const Flag& flag, OptionValues& values) {
  const std::string name{flag.name};
  const std::string help{flag.help};
  if (flag.value.empty()) {
    parser.add_flag_callback("--" + name, [&values, name] { values[name] = ""; }, help);
    return;
  }
  const auto keep = [&values, name](const std::string& value) { values[name] = value; };
  parser.add_option_function<std::string>("--" + name, keep, help)
      ->option_text(std::string{flag.value})
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
}

void describe(CLI::App& parser, const Subcommand& subcommand, Arguments& arguments) {
  std::string usage{subcommand.name};
  if (subcommand.options || !subcommand.flags.empty()) usage += " [OPTIONS]";
  if (const auto& operand = subcommand.operand) {
    usage += fmt::format(" {}", operand->value);
    parser.add_option(std::string{operand->value}, arguments.operand, std::string{operand->help})
        ->option_text(" ")
        ->required();
  }
  if (subcommand.command == TakesCommand::optional) usage += " [-- CMD...]";
  if (subcommand.command == TakesCommand::required) usage += " -- CMD...";
  parser.formatter(std::make_shared<HelpFormat>(usage));
  parser.footer(fmt::format("Example:\n  {}", subcommand.example));
  // The first word that is not ours starts the command, even without "--".
  parser.allow_extras()->prefix_command(subcommand.command != TakesCommand::no);

  for (const Flag& flag : subcommand.flags) add_flag(parser, flag, arguments.flags);
  for (const Option& option : request_options()) {
    if (subcommand.options >= option.scope) {
      add_flag(parser, {option.name, option.value, option.help}, arguments.options);
    }
  }
}

int run_subcommand(const Subcommand& subcommand, const std::vector<std::string>& words) {
  if (subcommand.command == TakesCommand::verbatim) return subcommand.run({.command = words});
  const auto refuse = [&](std::string_view fault) {
    return RequestError{fmt::format("{}; see `moorage {} --help`", fault, subcommand.name)};
  };
  Arguments arguments;
  CLI::App parser{std::string{subcommand.summary}};
  describe(parser, subcommand, arguments);
  const auto dashes = std::ranges::find(words, "--");
  try {
    parser.parse(std::vector(std::make_reverse_iterator(dashes), words.rend()));
  } catch (const CLI::CallForHelp&) {
    fmt::print("{}", parser.help());
    return 0;
  } catch (const CLI::ParseError& error) {
    throw refuse(printable(error.what()));
  }

  std::vector<std::string>& command = arguments.command;
  command = parser.remaining();
  // The parser would give "--log-dir=$UNSET" the next word as its value.
  for (auto word = words.begin(); word < dashes - std::ssize(command); ++word) {
    if (word->starts_with("--") && word->find('=') == word->size() - 1) {
      throw refuse(fmt::format("{} has no value; give one or leave it out", quote(*word)));
    }
  }
  if (!command.empty() && command.front().starts_with('-')) {
    throw refuse(fmt::format("{} is not an option of {}", quote(command.front()), subcommand.name));
  }
  if (dashes != words.end()) {
    command.insert(command.end(), dashes + (command.empty() ? 1 : 0), words.end());
  }
  if (!command.empty() && subcommand.command == TakesCommand::no) {
    throw refuse(fmt::format("{} does not take {}", subcommand.name, quote(command.front())));
  }
  if (command.empty() && subcommand.command == TakesCommand::required) {
    throw refuse(fmt::format("a command is missing, as in `{}`", subcommand.example));
  }
  return subcommand.run(arguments);
}

std::string overview() {
  std::string text =
      "A GPU worker runtime: right placement and one memory pool for every library\n\n"
      "Usage: moorage COMMAND [--help]\n       moorage --version\n\nCommands:\n";
  for (const Subcommand& one : subcommands())
    text += fmt::format("  {:13}{}\n", one.name, one.summary);
  return text + "\nExample:\n  moorage run -- python pipeline.py\n";
}

int dispatch(const std::vector<std::string>& words) {
  if (words.empty()) {
    fmt::print(stderr, "{}", overview());
    return 2;
  }
  const std::string& name = words.front();
  if (name == "--version" || name == "--help" || name == "-h") {
    fmt::print("{}", name == "--version" ? "moorage " MOORAGE_VERSION "\n" : overview());
    return 0;
  }
  std::vector<std::string> names;
  for (const Subcommand& subcommand : subcommands()) {
    if (subcommand.name == name)
      return run_subcommand(subcommand, {words.begin() + 1, words.end()});
    names.emplace_back(subcommand.name);
  }
  throw RequestError{
      fmt::format("{} is not a command; use one of: {}", quote(name), join(names, ", "))};
}

int status_of(const std::exception& error) {
  if (const auto* failed = dynamic_cast<const CommandError*>(&error)) return failed->status();
  return dynamic_cast<const RequestError*>(&error) != nullptr ? 2 : 1;
}

}  // namespace
}  // namespace moorage::cli

int main(int count, char** words) try {
  const int status = moorage::cli::dispatch({words + 1, words + count});
  if (std::fflush(stdout) != 0) moorage::throw_errno("cannot write standard output");
  return status;
} catch (const std::exception& error) {
  std::fprintf(stderr, "moorage: %s\n", error.what());
  return moorage::cli::status_of(error);
}
