#pragma once

#include <string>

#include "memory/pages/settings.hpp"
#include "memory/sharing/sharer.hpp"
#include "moorage/moorage.h"

namespace moorage::runtime {

/// All throw `RequestError`.
[[nodiscard]] peers::SharingSettings sharing_from_environment();
[[nodiscard]] pool::Settings settings_from_environment(int device, std::string_view uuid = {});
[[nodiscard]] pool::Settings settings_from(const moorage_pool_options& options);

}  // namespace moorage::runtime
