#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "front/replay/log_reader.hpp"

namespace moorage {

struct Replayed {
  std::uint64_t operations = 0;
  std::uint64_t peak_live_bytes = 0;  ///< Of the whole log, as it asked for them.
  std::uint64_t peak_held_bytes = 0;
  std::uint64_t remapped_bytes = 0;
  double ns_per_operation = 0;          ///< In the pool, with its growth from empty.
  std::optional<std::string> shortage;  ///< Where and why the log stopped fitting.
  std::vector<std::string> warnings;
};

/// Runs a log through a new pool on CUDA device 0. No memory is touched.
[[nodiscard]] Replayed replay(ByteSource log, std::optional<std::uint64_t> limit);

/// The smallest limit, to a page, under which `fits` holds, given a replay with room to spare.
[[nodiscard]] std::uint64_t smallest_limit(const Replayed& roomy,
                                           const std::function<bool(std::uint64_t)>& fits);

}  // namespace moorage
