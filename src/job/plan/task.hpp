#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/environment.hpp"
#include "base/id_set.hpp"

namespace moorage {

/// A launcher that can give each task its GPUs and hide the others.
enum class Scheduler { none, slurm, flux };

/// One process's place in a job that another launcher started.
struct Task {
  unsigned rank = 0;
  unsigned local_rank = 0;
  std::optional<unsigned> world_size;
  std::optional<unsigned> local_size;
  std::optional<std::string> first_host;
  Scheduler scheduler = Scheduler::none;
  std::optional<unsigned> gpus;       ///< How many the launcher has set aside for each task.
  std::optional<unsigned> node_gpus;  ///< How many this node's tasks have together.
  std::vector<IdSet> node_cpus;       ///< Those of each task on this node, if the launcher says.
  bool own_cpus = false;              ///< The launcher has already given this task CPUs of its own.
  bool read_by_jax = false;           ///< JAX finds its ranks in this launcher's variables too.
};

/// From the variables of torchrun, Open MPI, MVAPICH, MPICH, Flux or Slurm, in that order: where
/// several are present, the later ones started the earlier. Throws `RequestError` if they make no
/// sense.
[[nodiscard]] std::optional<Task> find_task(const Environment& environment);

/// For when there is no task: a warning, if some other launcher seems to have started this process.
[[nodiscard]] std::optional<std::string> unknown_launcher(const Environment& environment);

}  // namespace moorage
