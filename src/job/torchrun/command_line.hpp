#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/environment.hpp"
#include "job/plan/request.hpp"

// torchrun's command line, read as Python's argparse reads it, with moorage's options among it.

namespace moorage::torchrun {

struct Flag {
  std::string_view name;   ///< Without the leading dashes, and with `-` for `_`.
  std::string_view value;  ///< The value's name in the help; empty for a switch.
  std::string_view help;
  char letter = 0;           ///< Its short form, if it has one.
  bool has_variable = true;  ///< PET_NAME gives its default.
};

/// torchrun's own flags.
[[nodiscard]] std::span<const Flag> torchrun_flags();
/// Those that moorage adds: its options for workers, and a few more.
[[nodiscard]] std::vector<Flag> added_flags();
/// "PET_NPROC_PER_NODE" for "nproc-per-node".
[[nodiscard]] std::string variable_for(std::string_view flag);

struct CommandLine {
  OptionValues flags;  ///< torchrun's, from the words or else the variables. A switch is "1".
  OptionValues added;  ///< moorage's. A switch is empty.
  /// Flags of a newer torchrun than this code knows, as they were typed after --hand-over.
  std::vector<std::string> unknown;
  std::vector<std::string> script;  ///< With its arguments.
  bool wants_help = false;
};

/// Throws `RequestError`.
[[nodiscard]] CommandLine parse_command_line(std::span<const std::string> words,
                                             const Environment& environment);

/// `text` with each `$name` or `${name}` of `values` replaced and `$$` halved, as Python's
/// `Template.safe_substitute` does to a worker's arguments. All else stays.
[[nodiscard]] std::string substitute(std::string_view text, const Environment& values);
/// The text that `substitute` turns into `text`.
[[nodiscard]] std::string escape(std::string_view text);

}  // namespace moorage::torchrun
