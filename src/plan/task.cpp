#include "plan/task.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.hpp"
#include "base/text.hpp"
#include "plan/request.hpp"

namespace moorage {
namespace {

struct Launcher {
  std::string_view local_rank;
  std::string_view rank;
  std::string_view local_size;
  std::string_view world_size;
};

constexpr Launcher launchers[] = {
    // Our own LOCAL_RANK is an ordinal, so a worker's place is read from our own variable.
    {"MOORAGE_LOCAL_RANK", "RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE"},
    {"LOCAL_RANK", "RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE"},
    {"OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE",
     "OMPI_COMM_WORLD_SIZE"},
    {"MPI_LOCALRANKID", "PMI_RANK", "MPI_LOCALNRANKS", "PMI_SIZE"},
    {"PALS_LOCAL_RANKID", "PALS_RANKID", "PALS_LOCAL_SIZE", "PMI_SIZE"},  // Cray's MPICH.
    {"SLURM_LOCALID", "SLURM_PROCID", "", "SLURM_NTASKS"},
};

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
    if (!tasks || !nodes || *tasks > most_workers_per_node) return std::nullopt;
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

bool slurm_masks_differ(const Environment& environment) {
  const auto masks = split_list(lookup(environment, "SLURM_CPU_BIND_LIST").value_or(""));
  return std::ranges::adjacent_find(masks, std::not_equal_to{}) != masks.end();
}

}  // namespace

std::optional<Task> find_task(const Environment& environment) {
  for (const Launcher& launcher : launchers) {
    const auto local_rank = number(environment, launcher.local_rank, most_workers_per_node - 1);
    if (!local_rank) continue;
    Task task{.rank = number(environment, launcher.rank, INT32_MAX).value_or(*local_rank),
              .local_rank = *local_rank,
              .world_size = number(environment, launcher.world_size, INT32_MAX),
              .local_size = number(environment, launcher.local_size, most_workers_per_node),
              .under_slurm = launcher.local_rank == "SLURM_LOCALID"};
    if (task.under_slurm) {
      if (task.rank == 0 && outside_slurm_step(environment)) return std::nullopt;
      task.local_size = slurm_local_size(environment);
      task.own_cpus = slurm_masks_differ(environment);
    } else {
      task.own_cpus = environment.contains("OMPI_MCA_orte_bound_at_launch");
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

}  // namespace moorage
