#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/environment.hpp"
#include "job/plan/request.hpp"

namespace moorage {

struct Attachment {
  std::string device_json;  ///< A list of all that the process now owns.
  /// Left to the caller to make, because Python keeps a copy of the environment.
  EnvironmentChanges changes;
  std::vector<std::string> notices;
};

/// Binds this process as `run` would have bound the worker for `device`, which may be a list. A
/// process that is already that worker keeps all that `options` does not name. One thread at a
/// time. Throws `Error` if CUDA has started with another device.
[[nodiscard]] Attachment attach(const std::optional<std::string>& device, OptionValues options);

}  // namespace moorage
