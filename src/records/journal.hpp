#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/kept_file.hpp"
#include "base/mutex.hpp"
#include "records/pool_figures.hpp"

// The writing side of a run directory; docs/reference/formats.md gives the format.

namespace moorage::status {

inline constexpr std::uint64_t kRunFormatVersion = 1;
/// The run directory, for workers to write their timelines in.
inline constexpr const char* kRunDirectoryVariable = "MOORAGE_RUN_DIR";

/// In quotes. Line breaks are kept; whatever else `printable` would replace is replaced.
[[nodiscard]] std::string json_string(std::string_view text);
/// Nanoseconds as seconds, to the millisecond.
[[nodiscard]] std::string json_seconds(std::uint64_t nanoseconds);
/// The members of a timeline's sample, without braces.
[[nodiscard]] std::string json_members(const PoolFigures& pool);

/// A file of JSON objects, one to a line. Each is handed to the kernel in one write, so that
/// threads need no lock and a killed process loses nothing that it had added.
class Journal {
 public:
  /// Makes the file, or goes on from its end. Throws `Error`.
  explicit Journal(std::string path);

  /// Adds {"event": EVENT, "time": TIME, MEMBERS}. Throws `Error`, also at 1 GiB.
  void add(std::string_view event, std::uint64_t time, std::string_view members = {}) const;

 private:
  std::string path_;
  mutable Mutex<Rank::leaf> mutex_;  ///< Guards the file.
  mutable KeptFile file_;
};

}  // namespace moorage::status
