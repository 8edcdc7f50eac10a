#include "front/cli/command.hpp"
#include "job/launch/preparation.hpp"
#include "job/launch/supervisor.hpp"

namespace moorage::cli {
namespace {

int run_workers(const Arguments& arguments) {
  return supervise(prepare_run(parse_request(arguments.options), arguments.command)).status;
}

}  // namespace

Subcommand run_command() {
  return {.name = "run",
          .summary = "Start one placed worker per GPU and supervise them",
          .example = "moorage run --devices 0,1 --pool-limit 80% -- python pipeline.py",
          .options = Scope::job,
          .command = TakesCommand::required,
          .run = run_workers};
}

}  // namespace moorage::cli
