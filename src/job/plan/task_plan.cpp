// The plan for one task of another launcher. Each task plans alone, and all must agree.

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "base/error.hpp"
#include "job/plan/binding.hpp"
#include "job/plan/equipment.hpp"
#include "job/plan/selection.hpp"

namespace moorage {
namespace {

/// Whether whoever started the task has given it all the `devices` that it sees, and has hidden
/// the other tasks'.
bool sees_only_its_own(const Task& task, const Request& request, std::size_t devices) {
  if (!request.devices.empty()) return false;
  if (task.gpus >= devices) return true;
  const unsigned tasks = task.local_size.value_or(task.local_rank + 1);
  // With one GPU for the whole step, the tasks really would share it.
  return devices == 1 && tasks > request.workers_per_gpu && task.scheduler != Scheduler::none &&
         task.node_gpus != 1U;
}

/// This task's number among those that see the same GPUs, if Slurm shows each task a part of the
/// node's (--gpu-bind=closest) and there are too many tasks to go by their local ranks.
std::optional<Task> within_its_group(const Task& task, const Survey& survey, const Request& request,
                                     const std::vector<Device>& devices) {
  const unsigned room = room_for_workers(request, devices.size());
  const std::size_t on_machine =
      devices_of(survey.inventory).size() + survey.inventory.inaccessible_gpus.size();
  const auto groups = static_cast<unsigned>(
      (task.node_gpus ? std::size_t{*task.node_gpus} : on_machine) / devices.size());
  if (task.scheduler != Scheduler::slurm || !request.devices.empty() || task.local_size <= room ||
      task.local_size > groups * room) {
    return std::nullopt;
  }

  IdSet near;
  for (const Device& device : devices) near = near | device.gpu.cpus.value_or(IdSet{});
  const auto is_near = [&](const IdSet& cpus) { return !(cpus & near).empty(); };
  const std::vector<IdSet>& masks = task.node_cpus;
  if (masks.size() == task.local_size && is_near(masks[task.local_rank])) {
    const auto size = static_cast<unsigned>(std::ranges::count_if(masks, is_near));
    const auto place = std::count_if(masks.begin(), masks.begin() + task.local_rank, is_near);
    if (size <= room) return Task{.local_rank = static_cast<unsigned>(place), .local_size = size};
  }
  // Slurm deals tasks to sockets in blocks (0-3, 4-7) or in turn (0,2,4,6 and 1,3,5,7). This gives
  // the members of a group different places in both cases.
  const unsigned place = (task.local_rank + task.local_rank / std::lcm(groups, room)) % room;
  return Task{.local_rank = place, .local_size = room};
}

Shape shape_of(const Task& task, const Request& request, std::size_t devices) {
  if (layout_size(request) && task.world_size && *layout_size(request) != *task.world_size) {
    throw RequestError{fmt::format("{}, but the launcher started {}; change either",
                                   describe_layout(request), *task.world_size)};
  }
  // Where the launcher does not say, every task must guess alike, or their cores would overlap.
  const unsigned guess = std::min({room_for_workers(request, devices), kMostWorkersPerNode,
                                   task.world_size.value_or(UINT32_MAX)});
  Shape shape{.local_size = task.local_size.value_or(std::max(guess, task.local_rank + 1))};
  shape.world_size = task.world_size.value_or(std::max(shape.local_size, task.rank + 1));
  shape.first_rank = task.rank - std::min(task.rank, task.local_rank);
  return shape;
}

/// JAX takes the launcher's local rank for an ordinal, unless this variable names others.
void tell_jax(Worker& worker, const Environment& inherited) {
  const bool is_users =
      inherited.contains("JAX_LOCAL_DEVICE_IDS") && !inherited.contains("MOORAGE_DEVICE_UUID");
  if (is_users) return;
  std::string ordinals;
  for (std::size_t at = 0; at < worker.devices.size(); ++at) {
    ordinals += fmt::format("{}{}", at > 0 ? "," : "", static_cast<unsigned>(worker.ordinal) + at);
  }
  worker.env["JAX_LOCAL_DEVICE_IDS"] = ordinals;
}

}  // namespace

Plan plan_task(const Survey& survey, const Request& asked, const Task& task) {
  const Environment& inherited = survey.constraints.environment;
  const Visibility selected = select_devices(survey, asked.devices);
  const std::vector<Device>& devices = selected.devices;
  Request request = asked;
  if (!request.gpus_per_worker && request.devices.empty() && task.gpus &&
      request.base_gpu_id == 0 && request.gpu_id_step == 1 &&
      std::ranges::none_of(devices, [](const Device& one) { return one.slice.has_value(); })) {
    request.gpus_per_worker = std::min<std::size_t>(*task.gpus, devices.size());
  }
  const Shape shape = shape_of(task, request, devices.size());
  if (wants_free_devices(request.devices) && shape.world_size > 1 && task.local_size != 1U) {
    throw RequestError{
        "--devices free: the tasks of another launcher would each find different GPUs free; name "
        "the GPUs, or start the job with `moorage run` or `moorage torchrun`"};
  }

  // The workers that divide what this task sees, and its number among them.
  const bool alone = sees_only_its_own(task, request, devices.size());
  if (alone && devices.size() == 1) request.base_gpu_id = 0;
  const Task group =
      alone ? Task{.local_size = 1}
            : within_its_group(task, survey, request, devices)
                  .value_or(Task{.local_rank = task.local_rank, .local_size = shape.local_size});
  Plan plan = empty_plan(survey, selected);
  plan.workers = seat_workers(devices, request,
                              {.local_size = *group.local_size, .first_rank = shape.first_rank});
  if (task.scheduler == Scheduler::slurm && group.local_size < shape.local_size) {
    plan.warnings.push_back(fmt::format(
        "Slurm has hidden {} other tasks' GPUs from this one, so NCCL cannot use NVLink; ask for "
        "--gpus-per-node {}, and moorage will give each task its GPU",
        alone ? "the" : "some", alone ? "instead of --gpus-per-task" : "with --gpu-bind=none"));
  }
  show_devices(plan, survey, request);
  equip_workers(plan, survey, request, shape, group.local_rank);

  const auto drop_others = [&] {
    std::erase_if(plan.workers,
                  [&](const Worker& one) { return one.local_rank != group.local_rank; });
  };
  if (task.own_cpus) drop_others();
  bind_workers(plan, survey.inventory, survey.constraints, request, group.local_rank);
  drop_others();
  Worker& worker = plan.workers.front();
  worker.rank = task.rank;
  worker.local_rank = task.local_rank;
  worker.env["MOORAGE_LOCAL_RANK"] = std::to_string(task.local_rank);
  if (alone && !task.own_cpus) worker.threads = std::max(1U, worker.threads / shape.local_size);
  if (task.read_by_jax) tell_jax(worker, inherited);

  set_rank_variables(plan, inherited, request, shape, task.first_host);
  plan.any_port = false;
  finish_plan(plan, inherited, request);
  return plan;
}

}  // namespace moorage
