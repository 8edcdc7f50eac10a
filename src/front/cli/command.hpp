#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "job/plan/options/defaults.hpp"
#include "job/plan/request.hpp"

// A subcommand is a value, so that only main.cpp needs the argument parser.

namespace moorage::cli {

struct Flag {
  std::string_view name;   ///< Without the leading dashes.
  std::string_view value;  ///< The value's name in the help; empty for a switch.
  std::string_view help;
};

struct Arguments {
  OptionValues flags;    ///< The subcommand's own flags that were given; a switch's value is empty.
  OptionValues options;  ///< Those of the request, for `parse_request`.
  std::vector<options::Setting> defaults;  ///< Those of `options` that were not typed.
  std::string operand;
  std::string second_operand;
  std::vector<std::string> operands;  ///< Instead of `operand`, if that repeats.
  std::vector<std::string> command;

  [[nodiscard]] bool has(std::string_view flag) const { return flags.contains(flag); }
  [[nodiscard]] std::optional<std::string> value(std::string_view flag) const {
    return has(flag) ? std::optional{flags.find(flag)->second} : std::nullopt;
  }
};

/// With `verbatim` nothing is parsed, not even --help: every word goes into the command.
enum class TakesCommand { no, optional, required, verbatim };

struct Subcommand {
  std::string_view name;
  std::string_view summary;
  std::string_view example;
  std::optional<Flag> operand;  ///< A required argument without dashes.
  bool repeats_operand = false;
  std::optional<Flag> second_operand;
  std::vector<Flag> flags;
  std::optional<Scope> options;  ///< Which of the request's options it takes.
  TakesCommand command = TakesCommand::no;
  /// Returns the exit status, or throws `Error`.
  int (*run)(const Arguments& arguments);
};

inline constexpr Flag kJsonFlag{"json", "", "Print JSON"};
inline constexpr Flag kMachineFlag{"machine", "M",
                                   "A built-in machine or a machine file instead of this one"};

[[nodiscard]] std::vector<Subcommand> subcommands();
/// Its own flags, and the request's options that it takes.
[[nodiscard]] std::vector<Flag> flags_of(const Subcommand& subcommand);

// Each is defined in the file of its name.
Subcommand devices_command();
Subcommand wrap_command();
Subcommand plan_command();
Subcommand run_command();
Subcommand exec_command();
Subcommand torchrun_command();
Subcommand doctor_command();
Subcommand dask_worker_command();
Subcommand simulate_command();
Subcommand top_command();
Subcommand report_command();
Subcommand replay_command();
Subcommand cdi_command();
Subcommand completion_command();
// These four are in requests.cpp.
Subcommand sleep_command();
Subcommand wake_command();
Subcommand trim_command();
Subcommand limit_command();

}  // namespace moorage::cli
