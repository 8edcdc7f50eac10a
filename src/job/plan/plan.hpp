#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "job/machine/inventory.hpp"
#include "job/machine/survey.hpp"
#include "job/plan/request.hpp"
#include "job/plan/task.hpp"

namespace moorage {

/// The pool that a worker has on each of its devices. All figures are one pool's own.
struct PoolPlan {
  Memory memory = Memory::device;  ///< Never `automatic`.
  std::optional<std::uint64_t> size_bytes;
  std::optional<std::uint64_t> limit_bytes;
  std::optional<std::uint64_t> gpu_size_bytes;
  std::optional<std::uint64_t> headroom_bytes;
  std::optional<std::uint64_t> host_limit_bytes;
  /// Except this one: --host-limit undivided, if it was given, for all of the user's pools.
  std::optional<std::uint64_t> total_host_limit_bytes;
};

struct LayoutRanks {
  unsigned tp = 0;
  unsigned pp = 0;
  unsigned dp = 0;
};

struct Worker {
  unsigned rank = 0;
  unsigned local_rank = 0;  ///< Its number on this node, whatever LOCAL_RANK says.
  std::optional<LayoutRanks> layout;
  Device device;                ///< The first of `devices`.
  std::vector<Device> devices;  ///< All that it owns.
  CudaOrdinal ordinal{};        ///< Of `device`, in its own process. The others follow it.
  IdSet cpus;
  IdSet memory_nodes;  ///< Empty leaves the memory policy alone.
  unsigned threads = 1;
  std::vector<std::string> nics;
  PoolPlan pool;
  EnvironmentChanges env;
};

struct Plan {
  std::string machine;
  bool simulated = false;
  /// Nobody chose MASTER_PORT and no other node needs to know it, so the launcher may move it.
  bool any_port = false;
  bool is_wrapped = false;      ///< Its one worker is a command that has no rank and no place.
  std::vector<Worker> workers;  ///< This node's, by rank.
  std::vector<std::string> warnings;
};

/// Pure: reads nothing but its arguments. Throws `RequestError`.
[[nodiscard]] Plan plan_workers(const Survey& survey, const Request& request);
/// As `plan_workers`, for the one worker that another launcher has started as `task`.
[[nodiscard]] Plan plan_task(const Survey& survey, const Request& request, const Task& task);

[[nodiscard]] std::string to_json(const Plan& plan);
/// A JSON list, each device as in a plan.
[[nodiscard]] std::string to_json(const Inventory& inventory, const std::vector<Device>& devices);

}  // namespace moorage
