#include <fmt/core.h>

#include <algorithm>
#include <iterator>

#include "front/cli/command.hpp"
#include "job/torchrun/launcher.hpp"

namespace moorage::cli {
namespace {

constexpr std::string_view kTorchrunSummary =
    "Take torchrun's command line, and add placement, the pool and the guard";
constexpr std::string_view kTorchrunExample = "moorage torchrun --nproc-per-node 8 train.py";

void print_flags(std::string_view heading, std::span<const torchrun::Flag> flags) {
  fmt::print("\n{}:\n", heading);
  for (const torchrun::Flag& flag : flags) {
    if (flag.help.empty()) continue;
    const std::string letter = flag.letter == 0 ? "" : fmt::format("-{}, ", flag.letter);
    fmt::print("  {:34}{}\n", fmt::format("{}--{} {}", letter, flag.name, flag.value), flag.help);
  }
}

int replace_torchrun(const Arguments& arguments) {
  const auto line = torchrun::parse_command_line(arguments.command, current_environment());
  if (!line.wants_help) return torchrun::launch(line);
  fmt::print("{}\n\nUsage: moorage torchrun [OPTIONS] SCRIPT [ARGUMENTS...]\n", kTorchrunSummary);
  print_flags("torchrun's options, also with _ for - and as PET_ variables",
              torchrun::torchrun_flags());
  print_flags("moorage's options", torchrun::added_flags());
  fmt::print("\nExample:\n  {}\n", kTorchrunExample);
  return 0;
}

}  // namespace

Subcommand torchrun_command() {
  // Only for completion and suggestions: the words are parsed as torchrun parses them.
  std::vector<torchrun::Flag> all = torchrun::added_flags();
  std::ranges::copy(torchrun::torchrun_flags(), std::back_inserter(all));
  std::vector<Flag> flags;
  for (const torchrun::Flag& flag : all) {
    if (!flag.help.empty()) flags.push_back({flag.name, flag.value, flag.help});
  }
  return {.name = "torchrun",
          .summary = kTorchrunSummary,
          .example = kTorchrunExample,
          .flags = flags,
          .command = TakesCommand::verbatim,
          .run = replace_torchrun};
}

}  // namespace moorage::cli
