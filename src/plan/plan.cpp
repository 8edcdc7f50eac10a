#include "plan/plan.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.hpp"
#include "base/text.hpp"
#include "plan/binding.hpp"
#include "plan/budget.hpp"
#include "plan/selection.hpp"

namespace moorage {
namespace {

constexpr unsigned default_port = 29500;

/// How this node's workers sit in the whole job.
struct Shape {
  unsigned local_size = 1;
  unsigned world_size = 1;
  unsigned first_rank = 0;
};

/// The ranks that --tp, --pp and --dp call for, if any is given.
std::optional<std::uint64_t> layout_size(const Request& request) {
  if (!request.tp && !request.pp && !request.dp) return std::nullopt;
  return std::uint64_t{request.tp.value_or(1)} * request.pp.value_or(1) * request.dp.value_or(1);
}

std::string describe_layout(const Request& request) {
  return fmt::format("--tp {} --pp {} --dp {} makes {} ranks", request.tp.value_or(1),
                     request.pp.value_or(1), request.dp.value_or(1), *layout_size(request));
}

/// As many workers as the base and the step find devices for.
unsigned room_for_workers(const Request& request, std::size_t devices) {
  const std::size_t from_base = devices - std::min<std::size_t>(request.base_gpu_id, devices - 1);
  const std::size_t step = std::max(1U, request.gpu_id_step);
  return static_cast<unsigned>((from_base + step - 1) / step) * request.workers_per_gpu;
}

Shape shape_job(const Request& request, std::size_t devices) {
  if (request.node_rank >= request.nnodes) {
    throw RequestError{fmt::format("--node-rank {} is not below --nnodes {}; nodes count from 0",
                                   request.node_rank, request.nnodes)};
  }
  std::uint64_t local = request.workers.value_or(room_for_workers(request, devices));
  if (const auto ranks = layout_size(request)) {
    if (*ranks % request.nnodes != 0) {
      throw RequestError{fmt::format("{}, which --nnodes {} cannot share equally; change either",
                                     describe_layout(request), request.nnodes)};
    }
    local = *ranks / request.nnodes;
    if (request.workers && *request.workers != local) {
      throw RequestError{fmt::format("{}, {} on each node, not --workers {}; leave --workers out",
                                     describe_layout(request), local, *request.workers)};
    }
  }
  if (local > most_workers_per_node) {
    throw RequestError{fmt::format("{} workers on one node are too many; ask for at most {}", local,
                                   most_workers_per_node)};
  }
  const auto size = static_cast<unsigned>(local);
  return {size, size * request.nnodes, size * request.node_rank};
}

/// Ranks go to devices in order, the tensor-parallel rank changing fastest, so that the ranks that
/// talk most are neighbours.
std::vector<Worker> seat_workers(const std::vector<Device>& devices, const Request& request,
                                 const Shape& shape) {
  std::vector<Worker> workers;
  for (unsigned local = 0; local < shape.local_size; ++local) {
    const unsigned rank = shape.first_rank + local;
    const unsigned seat = local / request.workers_per_gpu;
    const std::size_t place = request.base_gpu_id + seat * request.gpu_id_step;
    // Plainly too many workers read best as the overlap that they would cause.
    if (place >= devices.size() && (request.base_gpu_id != 0 || request.gpu_id_step != 1)) {
      throw RequestError{
          fmt::format("--base-gpu-id {} with --gpu-id-step {} puts rank {} at place {} in a list "
                      "of {} devices, "
                      "which count from 0; lower them or use fewer workers",
                      request.base_gpu_id, request.gpu_id_step, rank, place, devices.size())};
    }
    const Device& device = devices[place % devices.size()];
    const auto holder = std::ranges::find(workers, device, &Worker::device);
    if (holder != workers.end() && holder->local_rank / request.workers_per_gpu != seat) {
      throw RequestError{fmt::format(
          "rank {} and rank {} would both get GPU {}; {}, or share on purpose with "
          "--workers-per-gpu",
          holder->rank, rank, device.label(),
          place >= devices.size()
              ? fmt::format("use at most {} workers on this node, not {}", local, shape.local_size)
          : request.gpu_id_step == 0 ? "raise --gpu-id-step from 0"
                                     : "name it once in --devices")};
    }
    workers.push_back({.rank = rank, .local_rank = local, .device = device});
  }
  return workers;
}

/// Sets each worker's visibility variables and ordinal.
void show_devices(Plan& plan, const Survey& survey, const Request& request) {
  const bool collective = request.tp > 1U || request.pp > 1U;
  Visible visible = request.visible.value_or(collective ? Visible::all : Visible::own);
  std::vector<Device> in_use;
  for (const Worker& worker : plan.workers) {
    if (in_use.empty() || in_use.back() != worker.device) in_use.push_back(worker.device);
  }
  const bool sliced =
      std::ranges::any_of(in_use, [](const Device& one) { return one.slice.has_value(); });
  if (visible != Visible::own && sliced && in_use.size() > 1) {
    plan.warnings.emplace_back(
        "MIG slices cannot reach other devices, so each worker sees only its own");
    visible = Visible::own;
  }

  for (Worker& worker : plan.workers) {
    const auto own = std::ranges::find(in_use, worker.device) - in_use.begin();
    std::vector<Device> seen = visible == Visible::own ? std::vector{worker.device} : in_use;
    if (visible == Visible::rotated) std::ranges::rotate(seen, seen.begin() + own);
    worker.ordinal = CudaOrdinal{visible == Visible::all ? static_cast<unsigned>(own) : 0};
    worker.env = showing(seen, survey);
  }
}

std::optional<std::string> as_text(std::optional<std::uint64_t> number) {
  return number ? std::optional{std::to_string(*number)} : std::nullopt;
}

void set_thread_variables(Worker& worker, const Environment& inherited) {
  // The others fall back on OpenMP's, so setting them would override the user's choice.
  if (inherited.contains("OMP_NUM_THREADS")) return;
  for (const char* name : {"OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"}) {
    if (!inherited.contains(name)) worker.env[name] = as_text(worker.threads);
  }
}

void set_runtime_variables(Worker& worker, const Request& request) {
  const bool cuda = worker.device.gpu.vendor == Vendor::nvidia;
  EnvironmentChanges& env = worker.env;
  env["MOORAGE_DEVICE_UUID"] = worker.device.uuid();
  env["MOORAGE_LOCAL_RANK"] = as_text(worker.local_rank);
  env["MOORAGE_WORKERS_PER_GPU"] = as_text(request.workers_per_gpu);
  env["MOORAGE_MEMORY"] = name_of(worker.pool.memory);
  env["MOORAGE_POOL_SIZE"] = as_text(worker.pool.size_bytes);
  env["MOORAGE_POOL_LIMIT"] = as_text(worker.pool.limit_bytes);
  env["MOORAGE_HEADROOM"] = as_text(worker.pool.headroom_bytes);
  env["MOORAGE_HOST_LIMIT"] = as_text(worker.pool.host_limit_bytes);
  env["MOORAGE_SHARE"] = cuda && !request.share.empty() ? join(request.share, ",") : "none";
  env["MOORAGE_GUARD"] = name_of(cuda ? request.guard : Guard::off);
}

/// Sets what torchrun would. `master` is the address to use if nobody has chosen one.
void set_rank_variables(Plan& plan, const Environment& inherited, const Request& request,
                        const Shape& shape, std::optional<std::string> master) {
  const bool one_node = shape.world_size == shape.local_size;
  if (one_node) master = "127.0.0.1";
  if (const auto address = lookup(inherited, "MASTER_ADDR")) master = address;
  if (request.master_addr) master = request.master_addr;
  if (!master) {
    plan.warnings.emplace_back(
        "the job spans nodes but MASTER_ADDR is not set; give --master-addr if its ranks must "
        "meet");
  }
  const auto port =
      request.master_port ? as_text(*request.master_port) : lookup(inherited, "MASTER_PORT");
  plan.any_port = one_node && !port;

  for (Worker& worker : plan.workers) {
    worker.env["RANK"] = as_text(worker.rank);
    worker.env["LOCAL_RANK"] = as_text(static_cast<unsigned>(worker.ordinal));
    worker.env["WORLD_SIZE"] = as_text(shape.world_size);
    worker.env["LOCAL_WORLD_SIZE"] = as_text(shape.local_size);
    worker.env["MASTER_ADDR"] = master;
    worker.env["MASTER_PORT"] = port.value_or(std::to_string(default_port));
  }
}

Plan empty_plan(const Survey& survey, const Visibility& selected) {
  Plan plan{.machine = survey.inventory.name,
            .simulated = survey.inventory.simulated,
            .warnings = survey.warnings};
  plan.warnings.insert(plan.warnings.end(), selected.warnings.begin(), selected.warnings.end());
  return plan;
}

/// Fills in all that follows from a worker's device, but for its CPUs. With `only`, a local rank,
/// the other workers are there just to take up their share.
void equip_workers(Plan& plan, const Survey& survey, const Request& request, const Shape& shape,
                   std::optional<unsigned> only = {}) {
  show_devices(plan, survey, request);
  const bool cuda = plan.workers.front().device.gpu.vendor == Vendor::nvidia;
  if (!cuda && (!request.share.empty() || request.guard != Guard::off)) {
    plan.warnings.emplace_back(
        "the pool and the guard need CUDA, so on AMD GPUs workers are only placed and supervised");
  }
  if (cuda && request.host_limit && !uses_host_memory(request.memory)) {
    plan.warnings.push_back(
        fmt::format("--host-limit has no effect with --memory {}", name_of(request.memory)));
  }
  for (Worker& worker : plan.workers) {
    if (only && only != worker.local_rank) continue;
    if (cuda) worker.pool = budget_pool(worker.device, plan, survey, request, shape.local_size);
    worker.nics = nearest_nics(survey.inventory, worker.device.gpu);
    set_runtime_variables(worker, request);
  }
}

void finish(Plan& plan, const Environment& inherited, const Request& request) {
  const unsigned tp = request.tp.value_or(1);
  const unsigned pp = request.pp.value_or(1);
  for (Worker& worker : plan.workers) {
    set_thread_variables(worker, inherited);
    if (!layout_size(request)) continue;
    worker.layout = {worker.rank % tp, worker.rank / tp % pp, worker.rank / tp / pp};
  }
}

/// Whether whoever started the task has also given it a GPU, and hidden the other tasks' GPUs.
bool has_own_gpu(const Task& task, const Environment& inherited, const Request& request,
                 std::size_t devices) {
  const unsigned tasks = task.local_size.value_or(task.local_rank + 1);
  if (tasks <= room_for_workers(request, devices) || !request.devices.empty()) return false;
  if (inherited.contains("MOORAGE_DEVICE_UUID")) return devices == 1;
  if (!task.under_slurm) return false;
  if (inherited.contains("SLURM_GPUS_PER_TASK")) return true;
  // With one GPU for the whole step, the tasks really would share it.
  return devices == 1 && lookup(inherited, "SLURM_GPUS_ON_NODE") != "1";
}

}  // namespace

Plan plan_workers(const Survey& survey, const Request& request) {
  const Inventory& inventory = survey.inventory;
  const Constraints& constraints = survey.constraints;
  const Environment& inherited = constraints.environment;
  const Visibility selected = select_devices(inventory, inherited, request.devices);
  const Shape shape = shape_job(request, selected.devices.size());
  Plan plan = empty_plan(survey, selected);
  plan.workers = seat_workers(selected.devices, request, shape);
  bind_workers(plan, inventory, constraints, request);
  equip_workers(plan, survey, request, shape);
  set_rank_variables(plan, inherited, request, shape, std::nullopt);
  for (Worker& worker : plan.workers) {
    worker.env["GROUP_RANK"] = as_text(request.node_rank);
    // Left by a torchrun above us, it would send rank 0 looking for a store that nobody hosts.
    worker.env["TORCHELASTIC_USE_AGENT_STORE"] = std::nullopt;
  }
  finish(plan, inherited, request);
  return plan;
}

Plan plan_task(const Survey& survey, const Request& request, const Task& task) {
  const Inventory& inventory = survey.inventory;
  const Constraints& constraints = survey.constraints;
  const Environment& inherited = constraints.environment;
  const Visibility selected = select_devices(inventory, inherited, request.devices);
  const std::size_t devices = selected.devices.size();
  if (layout_size(request) && task.world_size && *layout_size(request) != *task.world_size) {
    throw RequestError{fmt::format("{}, but the launcher started {}; change either",
                                   describe_layout(request), *task.world_size)};
  }
  // Where the launcher does not say, every task must guess alike, or their cores would overlap.
  const unsigned guess = std::min({room_for_workers(request, devices), most_workers_per_node,
                                   task.world_size.value_or(UINT32_MAX)});
  Shape shape{.local_size = task.local_size.value_or(std::max(guess, task.local_rank + 1))};
  shape.world_size = task.world_size.value_or(std::max(shape.local_size, task.rank + 1));
  shape.first_rank = task.rank - std::min(task.rank, task.local_rank);

  Plan plan = empty_plan(survey, selected);
  const bool own_gpu = has_own_gpu(task, inherited, request, devices);
  if (own_gpu) {
    plan.workers = {{.local_rank = task.local_rank, .device = selected.devices.front()}};
    if (task.under_slurm) {
      plan.warnings.emplace_back(
          "Slurm has hidden the other tasks' GPUs from this one, so NCCL cannot use NVLink; ask "
          "for "
          "--gpus-per-node instead of --gpus-per-task, and moorage will give each task its GPU");
    }
  } else {
    plan.workers = seat_workers(selected.devices, request, shape);
  }
  equip_workers(plan, survey, request, shape, task.local_rank);

  const auto drop_others = [&] {
    std::erase_if(plan.workers,
                  [&](const Worker& one) { return one.local_rank != task.local_rank; });
  };
  if (task.own_cpus) drop_others();
  bind_workers(plan, inventory, constraints, request, task.local_rank);
  drop_others();
  Worker& worker = plan.workers.front();
  worker.rank = task.rank;
  if (own_gpu && !task.own_cpus) worker.threads = std::max(1U, worker.threads / shape.local_size);

  set_rank_variables(plan, inherited, request, shape, task.first_host);
  plan.any_port = false;
  finish(plan, inherited, request);
  return plan;
}

}  // namespace moorage
