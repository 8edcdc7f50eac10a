#pragma once

#include <string>

// A commons is a folder in which the pools of several users find each other. Its members are those
// who may write to it, and they need not trust each other.

namespace moorage::status {

/// Holds the folder that --commons names.
inline constexpr const char* kCommonsVariable = "MOORAGE_COMMONS";
/// A reader looks no further, however many a member has put there. Each pool has two.
inline constexpr std::size_t kMostFilesInCommons = 2048;

/// The absolute `path` without links. Throws `RequestError`, with the remedy, unless the folder
/// is local, only members can enter it, and only root can remove or replace it or a member's files.
[[nodiscard]] std::string safe_commons(const std::string& path);
/// The same, and this process must be a member.
[[nodiscard]] std::string usable_commons(const std::string& path);

}  // namespace moorage::status
