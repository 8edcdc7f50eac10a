#pragma once

#include "front/replay/line_reader.hpp"

namespace moorage {

/// A log file, opened for reading. Throws `RequestError`.
/// `progress` is told the share read so far, if the file has a size.
[[nodiscard]] ByteSource open_log(const std::string& path,
                                  std::function<void(double)> progress = {});

}  // namespace moorage
