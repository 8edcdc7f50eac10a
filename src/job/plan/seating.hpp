#pragma once

#include "job/plan/plan.hpp"

// Which rank gets which devices, and which of them it sees.

namespace moorage {

/// How this node's workers sit in the whole job.
struct Shape {
  unsigned local_size = 1;
  unsigned world_size = 1;
  unsigned first_rank = 0;
};

/// The ranks that --tp, --pp and --dp call for, if any is given.
[[nodiscard]] std::optional<std::uint64_t> layout_size(const Request& request);
[[nodiscard]] std::string describe_layout(const Request& request);

/// How many devices each worker owns, from a list of `devices`.
[[nodiscard]] unsigned gpus_each(const Request& request, std::size_t devices);
/// As many workers as the base and the step find devices for; at least one.
[[nodiscard]] unsigned room_for_workers(const Request& request, std::size_t devices);
[[nodiscard]] Shape shape_job(const Request& request, std::size_t devices);

/// Throws `RequestError` if one process cannot use all of `devices`.
[[nodiscard]] Worker worker_on(std::vector<Device> devices, unsigned rank, unsigned local_rank);
/// Ranks go to devices in order, the tensor-parallel rank changing fastest, so that the ranks that
/// talk most are neighbours.
[[nodiscard]] std::vector<Worker> seat_workers(const std::vector<Device>& devices,
                                               const Request& request, const Shape& shape);

/// The devices of all the plan's workers, each once, in the order of ranks.
[[nodiscard]] std::vector<Device> devices_in_use(const Plan& plan);
/// Those of `devices` that no worker of the plan has.
[[nodiscard]] std::vector<Device> left_over(std::vector<Device> devices, const Plan& plan);
/// Sets each worker's visibility variables and ordinal.
void show_devices(Plan& plan, const Survey& survey, const Request& request);

}  // namespace moorage
