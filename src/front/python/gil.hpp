#pragma once

#include <Python.h>
#include <unistd.h>

namespace moorage {

/// Before 3.14, a finalising Python ends any thread that asks for the GIL by unwinding its stack,
/// which aborts the process at the first noexcept frame. Such a thread stays here instead.
template <typename Action>
void park_if_python_ends(Action action) noexcept {
  try {
    action();
  } catch (...) {
    for (;;) pause();
  }
}

/// Releases the GIL while it lives. Unlike nanobind's guard, it is safe in a daemon thread.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    park_if_python_ends([this] { PyEval_RestoreThread(thread_); });
  }

 private:
  PyThreadState* thread_ = PyEval_SaveThread();
};

}  // namespace moorage
