#pragma once

#include <cstdint>

namespace moorage {

/// The process's time, counted in fences: each fence ends one epoch and begins the next. Epochs can
/// only be compared.
enum class Epoch : std::uint64_t {
  none = 0,          ///< Before any work.
  all = UINT64_MAX,  ///< After all work.
};

}  // namespace moorage
