#pragma once

#include <vector>

#include "base/site.hpp"

namespace moorage::guard {

struct PythonStack {
  std::vector<Frame> frames;  ///< Outermost first.
  bool of_another_thread = false;
};

/// The calling thread's Python stack. For a thread with none, that of the Python thread that last
/// called this, or else the main one. Empty unless the process runs CPython 3.10 to 3.15.
[[nodiscard]] PythonStack python_stack();

/// Whether the process runs Python and is shutting it down.
[[nodiscard]] bool python_is_finalizing();

}  // namespace moorage::guard
