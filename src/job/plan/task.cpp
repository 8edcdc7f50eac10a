#include "job/plan/task.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.hpp"
#include "base/text.hpp"
#include "job/plan/request.hpp"

namespace moorage {
namespace {

struct Launcher {
  std::string_view local_rank;
  std::string_view rank;
  std::string_view local_size;
  std::string_view world_size;
  Scheduler scheduler = Scheduler::none;
};

constexpr Launcher kLaunchers[] = {
    // Our own LOCAL_RANK is an ordinal, so a worker's place is read from our own variable.
    {"MOORAGE_LOCAL_RANK", "RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE"},
    {"LOCAL_RANK", "RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE"},
    {"OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE",
     "OMPI_COMM_WORLD_SIZE"},
    {"MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_SIZE",
     "MV2_COMM_WORLD_SIZE"},
    {"MVP_COMM_WORLD_LOCAL_RANK", "MVP_COMM_WORLD_RANK", "MVP_COMM_WORLD_LOCAL_SIZE",
     "MVP_COMM_WORLD_SIZE"},  // MVAPICH from version 3.
    {"MPI_LOCALRANKID", "PMI_RANK", "MPI_LOCALNRANKS", "PMI_SIZE"},
    {"PALS_LOCAL_RANKID", "PALS_RANKID", "PALS_LOCAL_SIZE", "PMI_SIZE"},  // Cray's MPICH.
    {"FLUX_TASK_LOCAL_ID", "FLUX_TASK_RANK", "", "FLUX_JOB_SIZE", Scheduler::flux},
    {"SLURM_LOCALID", "SLURM_PROCID", "", "SLURM_NTASKS", Scheduler::slurm},
};

/// Ranks that launchers set without saying which tasks share a node.
constexpr std::string_view kSignsOfALauncher[] = {
    "RANK", "PMIX_RANK", "PMI_RANK", "PMI_ID", "JSM_NAMESPACE_RANK", "ALPS_APP_PE", "MPIRUN_RANK"};

std::optional<unsigned> number(const Environment& environment, std::string_view name,
                               unsigned most) {
  const auto text = lookup(environment, name);
  if (!text || trim(*text).empty()) return std::nullopt;
  const auto value = parse_unsigned(trim(*text));
  if (!value || *value > most) {
    throw RequestError{fmt::format("{}={} is not a whole number up to {}; correct it or unset it",
                                   name, quote(*text), most)};
  }
  return static_cast<unsigned>(*value);
}

std::optional<std::string> slurm_step_value(const Environment& environment,
                                            const std::string& name) {
  const auto of_step = lookup(environment, "SLURM_STEP_" + name);
  return of_step ? of_step : lookup(environment, "SLURM_" + name);
}

/// "2(x3),1" says that three nodes have two tasks each and the fourth has one.
std::optional<unsigned> slurm_local_size(const Environment& environment) {
  std::uint64_t node = number(environment, "SLURM_NODEID", INT32_MAX).value_or(0);
  for (const std::string& entry :
       split_list(slurm_step_value(environment, "TASKS_PER_NODE").value_or(""))) {
    const std::size_t open = entry.find("(x");
    const auto tasks = parse_unsigned(entry.substr(0, open));
    const auto nodes = open == std::string::npos
                           ? 1
                           : parse_unsigned(entry.substr(open + 2, entry.size() - open - 3));
    if (!tasks || !nodes || *tasks > kMostWorkersPerNode) return std::nullopt;
    if (node < *nodes) return static_cast<unsigned>(*tasks);
    node -= *nodes;
  }
  return std::nullopt;
}

/// "gpu[07-09,12]-ib,login1" starts with "gpu07-ib".
std::string first_host(std::string_view list) {
  std::string host;
  for (std::size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      host += list[at];
      continue;
    }
    host += list.substr(at + 1, list.find_first_of("-,]", at) - at - 1);
    at = std::min(list.find(']', at), list.size());
  }
  return host;
}

/// A batch script or an interactive shell has task 0's variables without being a task of any step.
bool outside_slurm_step(const Environment& environment) {
  if (!environment.contains("SLURMD_NODENAME")) return false;
  return parse_unsigned(lookup(environment, "SLURM_STEP_ID").value_or("")).value_or(UINT32_MAX) >
         INT32_MAX;
}

/// "0x0F,0xF0" gives the CPUs of two tasks. Nothing, if any mask cannot be read.
std::vector<IdSet> slurm_masks(const Environment& environment) {
  std::vector<IdSet> masks;
  for (const std::string& entry :
       split_list(lookup(environment, "SLURM_CPU_BIND_LIST").value_or(""))) {
    if (!entry.starts_with("0x") || entry.size() > IdSet::kMaxId / 4) return {};
    constexpr std::size_t kWordDigits = 2 * sizeof(unsigned long);
    std::vector<unsigned long> words;
    for (std::string_view rest = std::string_view{entry}.substr(2); !rest.empty();) {
      const std::size_t digits = std::min(kWordDigits, rest.size());
      const auto word = parse_unsigned(rest.substr(rest.size() - digits), 16);
      if (!word) return {};
      words.push_back(*word);
      rest.remove_suffix(digits);
    }
    masks.push_back(IdSet::from_mask(words));
  }
  return masks;
}

bool slurm_masks_differ(const Environment& environment) {
  const auto masks = split_list(lookup(environment, "SLURM_CPU_BIND_LIST").value_or(""));
  return std::ranges::adjacent_find(masks, std::not_equal_to{}) != masks.end();
}

/// The count that ends an entry such as "a100:2", "gres/gpu=2" or "gres/gpu:per_task:2".
std::optional<unsigned> slurm_gpus_per_task(const Environment& environment) {
  constexpr std::pair<std::string_view, std::string_view> kSources[] = {
      {"SLURM_GPUS_PER_TASK", ""},
      {"SLURM_TRES_PER_TASK", "gpu"},
      {"SLURM_TRES_BIND", "per_task"},
      {"SLURM_GPU_BIND", "per_task"}};
  for (const auto& [name, mark] : kSources) {
    for (const std::string& entry : split_list(lookup(environment, name).value_or(""))) {
      const auto count = parse_unsigned(entry.substr(entry.find_last_of(":=") + 1));
      if (entry.find(mark) != std::string::npos && count > 0U && count <= kMostWorkersPerNode) {
        return static_cast<unsigned>(*count);
      }
    }
  }
  return std::nullopt;
}

void read_slurm(Task& task, const Environment& environment) {
  task.local_size = slurm_local_size(environment);
  task.own_cpus = slurm_masks_differ(environment);
  task.node_cpus = slurm_masks(environment);
  task.gpus = slurm_gpus_per_task(environment);
  const std::uint64_t on_node = std::max<std::uint64_t>(
      parse_unsigned(lookup(environment, "SLURM_GPUS_ON_NODE").value_or("")).value_or(0),
      split_list(lookup(environment, "SLURM_STEP_GPUS").value_or("")).size());
  if (on_node > 0) task.node_gpus = std::min<std::uint64_t>(on_node, kMostWorkersPerNode);
}

/// Flux does not say how many tasks a node has, but spreads them evenly unless told otherwise.
void read_flux(Task& task, const Environment& environment) {
  const unsigned nodes = number(environment, "FLUX_JOB_NNODES", INT32_MAX).value_or(0);
  if (nodes == 0 || !task.world_size) return;
  const unsigned even = (*task.world_size + nodes - 1) / nodes;
  if (even > task.local_rank && even <= kMostWorkersPerNode) task.local_size = even;
}

/// MVAPICH's users copy their real launcher's ranks, often just the local one, into its variables.
/// That launcher knows more of the job.
bool is_copy_for_mvapich(const Launcher& launcher, const Environment& environment) {
  if (!launcher.local_rank.starts_with("MV")) return false;
  const auto agrees = [&](std::string_view name, std::string_view original) {
    const auto value = lookup(environment, name);
    return !value || value == lookup(environment, original);
  };
  return std::any_of(&launcher + 1, std::end(kLaunchers), [&](const Launcher& real) {
    return (real.scheduler != Scheduler::slurm || !outside_slurm_step(environment)) &&
           agrees(launcher.local_rank, real.local_rank) && agrees(launcher.rank, real.rank) &&
           agrees(launcher.world_size, real.world_size);
  });
}

}  // namespace

std::optional<Task> find_task(const Environment& environment) {
  for (const Launcher& launcher : kLaunchers) {
    const auto local_rank = number(environment, launcher.local_rank, kMostWorkersPerNode - 1);
    if (!local_rank || is_copy_for_mvapich(launcher, environment)) continue;
    Task task{.rank = number(environment, launcher.rank, INT32_MAX).value_or(*local_rank),
              .local_rank = *local_rank,
              .world_size = number(environment, launcher.world_size, INT32_MAX),
              .local_size = number(environment, launcher.local_size, kMostWorkersPerNode),
              .scheduler = launcher.scheduler,
              .read_by_jax = environment.contains("SLURM_LOCALID") ||
                             environment.contains("OMPI_COMM_WORLD_LOCAL_RANK")};
    if (task.scheduler == Scheduler::slurm) {
      if (task.rank == 0 && outside_slurm_step(environment)) return std::nullopt;
      read_slurm(task, environment);
    } else {
      task.own_cpus = environment.contains("OMPI_MCA_orte_bound_at_launch");
    }
    if (task.scheduler == Scheduler::flux) read_flux(task, environment);
    if (&launcher == kLaunchers && environment.contains("MOORAGE_DEVICE_UUID")) {
      task.gpus = std::max<std::size_t>(
          1, split_list(lookup(environment, "MOORAGE_DEVICE_UUIDS").value_or("")).size());
    }
    if (const auto hosts = slurm_step_value(environment, "NODELIST")) {
      task.first_host = first_host(*hosts);
    }
    if (task.local_rank >= task.local_size.value_or(UINT32_MAX) ||
        task.rank >= task.world_size.value_or(UINT32_MAX)) {
      throw RequestError{fmt::format(
          "{}={} and {}={} lie outside the job's size; unset variables left from another job",
          launcher.local_rank, task.local_rank, launcher.rank, task.rank)};
    }
    return task;
  }
  return std::nullopt;
}

std::optional<std::string> unknown_launcher(const Environment& environment) {
  for (const std::string_view name : kSignsOfALauncher) {
    if (const auto value = lookup(environment, name)) {
      return fmt::format(
          "{}={} comes from a launcher that moorage does not know, so every task takes itself for "
          "rank 0 of 1, on the first GPU; set LOCAL_RANK, RANK and WORLD_SIZE from that "
          "launcher's variables",
          name, quote(*value));
    }
  }
  return std::nullopt;
}

}  // namespace moorage
