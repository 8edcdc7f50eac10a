#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

// The guard is built from this layer, and must stay small and quick to load. So the layer uses
// system calls where other code would use <filesystem> and <fstream>.

namespace moorage::status {

/// Up to `most` bytes of a regular file. It never blocks on a pipe or a device.
[[nodiscard]] std::optional<std::string> read_regular_file(const std::string& path,
                                                           std::size_t most);
/// Sorted, without "." and "..". Empty if the directory cannot be read.
[[nodiscard]] std::vector<std::string> entries_of(const std::string& directory);

}  // namespace moorage::status
