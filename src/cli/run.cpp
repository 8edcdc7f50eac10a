#include "cli/command.hpp"
#include "discover/nvidia.hpp"
#include "discover/survey.hpp"
#include "launch/supervisor.hpp"

namespace moorage::cli {
namespace {

int run_workers(const Arguments& arguments) {
  const Request request = parse_request(arguments.options);
  const Plan plan = plan_workers(survey_gpus(Detail::launch), request);
  return supervise(make_job(plan, arguments.command, request.supervision, free_device_memory))
      .status;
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
