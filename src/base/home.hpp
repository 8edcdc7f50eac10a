#pragma once

#include <filesystem>

namespace moorage {

/// The folder that holds the Python package and, under `lib/`, the native libraries. It is found
/// from the file that this code was loaded from, so an installation can be moved.
/// Throws `Error` if the installation is incomplete.
[[nodiscard]] const std::filesystem::path& home();

}  // namespace moorage
