#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "memory/pages/settings.hpp"
#include "memory/sharing/neighbourhood.hpp"
#include "moorage/moorage.h"

namespace moorage::runtime {

/// How a shared pool deals with the user's other processes.
struct SharingSettings {
  std::optional<std::chrono::duration<double>> sleep_after;
  std::vector<peers::HostBound> host_bounds;
};

/// All throw `RequestError`.
[[nodiscard]] SharingSettings sharing_from_environment();
[[nodiscard]] pool::Settings settings_from_environment(int device, std::string uuid = {});
[[nodiscard]] pool::Settings settings_from(const moorage_pool_options& options);

}  // namespace moorage::runtime
