#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "records/process.hpp"

namespace moorage::status {

/// One mistake, however many processes made it.
struct Finding {
  enum class Kind { stray_context, shared_device, late_visibility, use_after_fork };

  Kind kind{};
  std::vector<Process> processes;    ///< For `shared_device`, one for each worker.
  std::vector<std::string> devices;  ///< The UUIDs wrongly used.
  Site site;                         ///< In the first process.
  std::optional<std::string> value;  ///< For `late_visibility`: what was set.
  bool fails_job = false;

  /// The same for the same mistake, whenever it is judged and whoever has made it so far.
  [[nodiscard]] std::string key() const;
};

/// How to judge processes that moorage did not place.
struct Rules {
  /// Work out which device is each one's own. Otherwise only placed workers have one.
  bool infer_workers = false;
  std::uint64_t workers_per_gpu = 1;
};

/// Pure: every mistake that the records show.
[[nodiscard]] std::vector<Finding> judge(const std::vector<Process>& processes,
                                         const Rules& rules = {});

/// The device that a placed worker's process really works on, or null while that is unclear.
[[nodiscard]] const DeviceUse* real_device(const Process& process);

}  // namespace moorage::status
