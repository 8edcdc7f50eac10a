#include "base/text.hpp"
#include "front/cli/command.hpp"
#include "job/launch/installation.hpp"
#include "job/launch/process.hpp"
#include "job/machine/machine_file.hpp"

namespace moorage::cli {
namespace {

int simulate(const Arguments& arguments) {
  const Placement placement{on_simulated_machine(current_environment(), arguments.operand)};
  check_command(arguments.command, placement.environment);
  become(arguments.command, placement);
}

}  // namespace

Subcommand simulate_command() {
  static const std::string machines =
      "A machine file, or one of: " + join(built_in_machines(), ", ");
  return {.name = "simulate",
          .summary = "Run any command, moorage included, on a simulated machine",
          .example = "moorage simulate dgx-1 -- moorage run -- printenv CUDA_VISIBLE_DEVICES",
          .operand = Flag{"machine", "MACHINE", machines},
          .command = TakesCommand::required,
          .run = simulate};
}

}  // namespace moorage::cli
