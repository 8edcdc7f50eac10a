#pragma once

#include "front/replay/line_reader.hpp"

namespace moorage {

/// The contents of an xz stream. Throws `RequestError` if it is damaged.
[[nodiscard]] ByteSource decompressed(ByteSource source);

}  // namespace moorage
