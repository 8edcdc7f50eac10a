#pragma once

#include <filesystem>
#include <string_view>

#include "base/environment.hpp"
#include "base/home.hpp"

namespace moorage {

/// The end of a sentence that the import hook prints on the import of Lightning or accelerate.
inline constexpr const char* kRankNoticeVariable = "MOORAGE_RANK_NOTICE";

/// Where an environment will be used. Another host has the installation, but not our state.
enum class Host { ours, any };

/// False for the tarball, and for any other build with MOORAGE_PYTHON=OFF.
[[nodiscard]] bool has_python_package(const std::filesystem::path& folder = home());

/// `environment` with the parts of the installation that its MOORAGE_SHARE and MOORAGE_GUARD call
/// for: the import hook first on PYTHONPATH and the guard first on LD_PRELOAD. Parts that an outer
/// job added are not repeated, and are taken out if they are not called for. For our own host,
/// paths are also made absolute, and a commons that cannot be used is refused. Throws `Error` for
/// that, or if `folder` cannot be written in a search path.
[[nodiscard]] Environment with_installation(Environment environment,
                                            const std::filesystem::path& folder = home(),
                                            Host host = Host::ours);

/// `environment` for a process on the simulated `machine`, a built-in name or a file.
/// Throws `RequestError` if the machine cannot be read.
[[nodiscard]] Environment on_simulated_machine(Environment environment, std::string_view machine);

}  // namespace moorage
