#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/site.hpp"
#include "records/pool_figures.hpp"

namespace moorage::status {

/// A process's contexts on one device. `site` is where the first was asked for.
struct DeviceUse {
  std::string uuid;
  std::uint64_t ordinal = 0;
  Site site;
  bool open = false;     ///< A context exists now.
  bool peer = false;     ///< A communication library opened it, after one on another device.
  bool refused = false;  ///< The strict guard did not let it be made.
  std::uint64_t allocated_bytes = 0;  ///< All that it has allocated there so far; may lag.

  bool operator==(const DeviceUse&) const = default;
};

/// CUDA_VISIBLE_DEVICES was set or removed after CUDA had read it.
struct LateChange {
  std::optional<std::string> value;
  Site site;
  bool relied_on = false;  ///< The process opened a context while this value stood.

  bool operator==(const LateChange&) const = default;
};

/// What is published about one process that has called CUDA, by its guard and, in a record of its
/// own, by its pool. Facts only: findings.hpp judges them. Times are nanoseconds since 1970.
struct Process {
  std::string host;
  std::uint64_t pid = 0;                 ///< Never used to test liveness.
  std::uint64_t pid_namespace = 0;       ///< That the ids belong to; 0 for the reader's own.
  std::vector<std::uint64_t> ancestors;  ///< The parent first.
  std::string command;
  std::uint64_t born = 0;
  std::uint64_t last_seen = 0;
  bool simulated = false;
  std::string machine;  ///< The simulated one: a built-in name or a path.
  std::string cpus;

  std::string job;  ///< Workers are compared only within one job.
  std::optional<std::uint64_t> rank;
  std::optional<std::uint64_t> local_rank;
  std::string assigned_uuid;                ///< Its own device; empty if moorage did not place it.
  std::vector<std::string> assigned_uuids;  ///< All its own devices, if it has several.
  std::uint64_t workers_per_gpu = 1;

  std::optional<Site> start;           ///< Where CUDA started: in an ancestor, if `fork` is set.
  std::optional<std::string> visible;  ///< CUDA_VISIBLE_DEVICES at that moment.
  bool sees_assigned = false;
  std::vector<DeviceUse> devices;  ///< In order of first use.
  std::vector<LateChange> late_changes;
  std::optional<Site> fork;  ///< Where it was forked from a process that had started CUDA.
  std::optional<Site> use_after_fork;
  std::string blind;  ///< Why the guard may have missed calls; empty if it saw them all.

  std::vector<PoolFigures> pools;

  bool alive = false;  ///< Filled in by the reader.

  /// "rank 3", or "pid 4711" if it has no rank.
  [[nodiscard]] std::string name() const;
  bool operator==(const Process&) const = default;
};

/// Whether two UUIDs have the same digits, whatever their prefixes and case.
[[nodiscard]] bool same_device(std::string_view first, std::string_view second);
/// Whether the text is "GPU-" or "MIG-" and a whole UUID.
[[nodiscard]] bool is_device_uuid(std::string_view text);
[[nodiscard]] std::uint64_t now();

/// One "key value" line for each field. Readers ignore keys that they do not know.
[[nodiscard]] std::string encode(const Process& process);
/// Nothing, if the text is not a whole record. Each list is cut at 1,024 entries.
[[nodiscard]] std::optional<Process> decode(std::string_view text);

}  // namespace moorage::status
