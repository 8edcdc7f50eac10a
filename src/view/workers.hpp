#pragma once

#include <string>
#include <vector>

#include "status/wording.hpp"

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

struct Snapshot {
  std::vector<LiveWorker> workers;  ///< By job, then rank.
  std::vector<status::Finding> findings;
  status::DeviceNames names;
};

/// Pure: joins the guards' records with the pools'. The GPUs are left for the caller to name.
[[nodiscard]] Snapshot join_records(const std::vector<status::Process>& guards,
                                    const std::vector<status::Process>& pools);

struct Screen {
  std::size_t columns = 80;
  std::size_t rows = SIZE_MAX;
  bool colour = false;
};

[[nodiscard]] std::string as_table(const Snapshot& snapshot, const Screen& screen);
[[nodiscard]] std::string as_json(const Snapshot& snapshot);
[[nodiscard]] std::string as_prometheus(const Snapshot& snapshot);

}  // namespace moorage::view
