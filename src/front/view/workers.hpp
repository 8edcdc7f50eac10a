#pragma once

#include <string>
#include <vector>

#include "records/wording.hpp"

// What `moorage top` shows, and its three forms.

namespace moorage::view {

/// One process on one GPU.
struct LiveWorker {
  status::Process process;
  std::string uuid;
  std::string gpu;  ///< As `moorage devices` labels it; empty if that is not known.
  std::optional<status::PoolFigures> pool;
  bool guarded = false;
};

struct GpuProcess {
  std::uint64_t pid = 0;  ///< As the driver numbers it, which may be in another PID namespace.
  std::string name;       ///< Empty if it cannot be seen from here.
  std::optional<std::uint64_t> bytes;
  std::string user;  ///< Empty whenever the name is.
};

/// A GPU or MIG slice, as far as its driver says.
struct LiveGpu {
  std::string label;
  std::string uuid;
  std::string model;
  bool simulated = false;
  std::optional<std::uint64_t> total_bytes;
  std::optional<std::uint64_t> free_bytes;
  std::optional<std::uint64_t> utilisation;  ///< The percentage of the time that a kernel ran.
  bool lists_processes = false;
  std::vector<GpuProcess> processes;  ///< Largest first.
};

/// Another member's pool in a commons, by its own account.
struct MemberPool {
  std::string user;                  ///< Safe to print.
  std::optional<std::uint64_t> pid;  ///< If it has one in this PID namespace.
  std::string uuid;
  std::string gpu;  ///< As in `LiveWorker`.
  bool simulated = false;
  std::uint64_t live_bytes = 0;
  std::uint64_t held_bytes = 0;
  std::uint64_t host_bytes = 0;
};

struct Snapshot {
  std::vector<LiveGpu> gpus;  ///< Each with only the processes that are not among the workers.
  std::vector<LiveWorker> workers;  ///< By job, then rank.
  std::vector<MemberPool> members;  ///< By user.
  std::vector<status::Finding> findings;
  status::DeviceNames names;
};

/// Pure: joins the guards' records with the pools'. The GPUs are left for the caller to name.
[[nodiscard]] Snapshot join_records(const std::vector<status::Process>& guards,
                                    const std::vector<status::Process>& pools);
/// Adds `gpu` without those of its processes that the snapshot shows as workers or members on it.
void add_gpu(Snapshot& snapshot, LiveGpu gpu);

struct Screen {
  std::size_t columns = 80;
  std::size_t rows = SIZE_MAX;
  bool colour = false;
};

/// The whole of it, however many rows the screen has; scroller.hpp fits it to them.
[[nodiscard]] std::string as_table(const Snapshot& snapshot, const Screen& screen);
[[nodiscard]] std::string as_json(const Snapshot& snapshot);
[[nodiscard]] std::string as_prometheus(const Snapshot& snapshot);

}  // namespace moorage::view
