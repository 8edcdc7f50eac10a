#pragma once

#include <filesystem>
#include <vector>

#include "front/view/run.hpp"

namespace moorage::view {

/// `path` itself if it is a run directory, or else those in it, oldest first.
/// Throws `RequestError` if there are none.
[[nodiscard]] std::vector<std::filesystem::path> find_runs(const std::filesystem::path& path);

/// Throws `RequestError` if run.json is damaged or of a later version. Other damage is passed over,
/// and listed in the result.
[[nodiscard]] Run read_run(const std::filesystem::path& folder);

}  // namespace moorage::view
