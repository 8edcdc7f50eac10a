#pragma once

#include <cstdint>

namespace moorage {

/// The host memory that this process may use.
[[nodiscard]] std::uint64_t usable_host_bytes();

}  // namespace moorage
