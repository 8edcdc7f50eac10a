#pragma once

#include <cstdint>
#include <string>
#include <vector>

// A pool keeps its peak in a mapped file, where the launcher finds it even after a KILL. The files
// are in the state directory: in a log directory on the network, a store could wait for a server.

namespace moorage::status {

inline constexpr const char* kPeakFolderVariable = "MOORAGE_RUN_PEAKS";

/// `count` zeros that stay mapped for good, of which the first is the peak; or null.
[[nodiscard]] std::uint64_t* map_peak_file(const std::string& folder, const std::string& timeline,
                                           std::uint64_t ordinal, std::size_t count);

struct LastPeak {
  std::string timeline;  ///< A file name in the run directory.
  std::uint64_t ordinal = 0;
  std::uint64_t bytes = 0;
};

[[nodiscard]] std::vector<LastPeak> read_peak_files(const std::string& folder);

}  // namespace moorage::status
