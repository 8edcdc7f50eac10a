#pragma once

#include <optional>
#include <string>

#include "base/environment.hpp"

namespace moorage {

/// One process's place in a job that another launcher started.
struct Task {
  unsigned rank = 0;
  unsigned local_rank = 0;
  std::optional<unsigned> world_size;
  std::optional<unsigned> local_size;
  std::optional<std::string> first_host;
  bool under_slurm = false;  ///< Slurm can give each task a GPU and hide the others.
  bool own_cpus = false;     ///< The launcher has already given this task CPUs of its own.
};

/// From the variables of torchrun, Open MPI, MPICH or Slurm, in that order: where several are
/// present, the later ones started the earlier. Throws `RequestError` if they make no sense.
[[nodiscard]] std::optional<Task> find_task(const Environment& environment);

}  // namespace moorage
