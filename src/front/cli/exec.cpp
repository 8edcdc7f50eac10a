#include "front/cli/command.hpp"
#include "front/cli/printing.hpp"
#include "job/launch/preparation.hpp"
#include "job/machine/discover/survey.hpp"
#include "job/plan/selection.hpp"
#include "records/identity.hpp"

namespace moorage::cli {
namespace {

int become_worker(const Arguments& arguments) {
  const Request request = parse_request(arguments.options, Scope::ranks);
  Survey found = survey_gpus(Detail::launch);
  Turn turn = look_for_free_devices(found, request);
  const Environment& inherited = found.constraints.environment;
  const Task alone{.world_size = 1, .local_size = 1};
  const std::optional<Task> task = find_task(inherited);
  Plan plan = plan_task(found, request, task.value_or(alone));
  if (const auto warning = unknown_launcher(inherited); warning && !task) {
    plan.warnings.push_back(*warning);
  }
  Worker& worker = plan.workers.front();
  // Only then is a descriptor left in the user's program.
  const Claims claims =
      wants_free_devices(request.devices) ? Claims{found, worker.devices} : Claims{};
  claims.keep_across_exec();
  turn = {};
  note_untrue_local_rank(worker, request,
                         "give `moorage exec` --visible all, or use `moorage torchrun`");
  Placement placement = place_worker(worker, plan.simulated, inherited);
  // Named here, where the launcher is still the parent, for the guards of all descendants.
  placement.environment[status::kJobVariable] = status::job_name();
  check_command(arguments.command, placement.environment);
  for (const std::string& notice : notices_for(plan)) say(notice);
  become(arguments.command, placement);
}

}  // namespace

Subcommand exec_command() {
  return {.name = "exec",
          .summary = "Become one placed worker, under srun, mpirun or torchrun",
          .example = "srun --gpus-per-node 4 --ntasks-per-node 4 moorage exec -- python train.py",
          .options = Scope::ranks,
          .command = TakesCommand::required,
          .run = become_worker};
}

}  // namespace moorage::cli
