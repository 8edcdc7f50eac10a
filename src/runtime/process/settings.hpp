#pragma once

#include <chrono>
#include <string>

#include "memory/pages/settings.hpp"
#include "moorage/moorage.h"

namespace moorage::runtime {

/// How a shared pool deals with the user's other processes.
struct SharingSettings {
  std::optional<std::chrono::duration<double>> sleep_after;
  std::uint64_t total_host_limit = 0;  ///< In bytes, for the host pages of them all.
};

/// All throw `RequestError`.
[[nodiscard]] SharingSettings sharing_from_environment();
[[nodiscard]] pool::Settings settings_from_environment(int device, std::string uuid = {});
[[nodiscard]] pool::Settings settings_from(const moorage_pool_options& options);

}  // namespace moorage::runtime
