#pragma once

#include <cstdint>
#include <string>

#include "base/site.hpp"

namespace moorage::guard {

/// Where a caller's frame begins, and the address at which it goes on.
struct CallerFrame {
  std::uintptr_t stack = 0;
  std::uintptr_t address = 0;
};
struct NativeCaller {
  std::string library;
  CallerFrame exit;  ///< The first frame outside moorage.
  CallerFrame site;  ///< That of `library`.
};
/// As `calling_library`, with the frames.
[[nodiscard]] NativeCaller native_caller();

/// The file name of the nearest native caller that is not mere plumbing: the CUDA runtime, the C
/// library or moorage itself.
[[nodiscard]] std::string calling_library();

/// Where the calling thread is. Call it with no lock held.
[[nodiscard]] Site call_site();

}  // namespace moorage::guard
