#include "guard/call_site.hpp"

#include <unwind.h>

#include <algorithm>

#include "guard/loader.hpp"
#include "guard/python_stack.hpp"

namespace moorage::guard {
namespace {

bool starts_with_any(std::string_view name, std::initializer_list<std::string_view> prefixes) {
  return std::ranges::any_of(prefixes, [&](auto prefix) { return name.starts_with(prefix); });
}

struct Callers {
  std::string_view runtime;
  std::string_view library;
  CallerFrame exit;
  CallerFrame site;
  int frames_left = 64;
};

_Unwind_Reason_Code visit_frame(_Unwind_Context* frame, void* data) {
  Callers& callers = *static_cast<Callers*>(data);
  const std::string_view name =
      file_name(file_of(reinterpret_cast<const void*>(_Unwind_GetIP(frame) - 1)));
  callers.site = {_Unwind_GetCFA(frame), _Unwind_GetIP(frame)};
  if (callers.exit.address == 0 && !name.starts_with("libmoorage")) callers.exit = callers.site;
  if (name.starts_with("libcudart")) {
    callers.runtime = name;
  } else if (!starts_with_any(name, {"libmoorage", "libcuda.so", "libc.so", "libc-", "libpthread",
                                     "libstdc++", "libffi"})) {
    callers.library = name;
  }
  return callers.library.empty() && --callers.frames_left > 0 ? _URC_NO_REASON : _URC_END_OF_STACK;
}

/// Drops moorage's own Python, which stands between the program and its libraries.
void drop_own_frames(std::vector<Frame>& frames) {
  constexpr std::string_view kInHome = "lib/libmoorage_guard.so";
  std::string_view home = file_of(reinterpret_cast<const void*>(&drop_own_frames));
  if (!home.ends_with(kInHome) || home == kInHome) return;
  home.remove_suffix(kInHome.size());
  std::erase_if(frames, [&](const Frame& frame) { return frame.file.starts_with(home); });
}

}  // namespace

NativeCaller native_caller() {
  Callers callers;
  _Unwind_Backtrace(visit_frame, &callers);
  const bool unnamed = callers.library.empty() || callers.library.starts_with("_ctypes");
  return {std::string{unnamed && !callers.runtime.empty() ? callers.runtime : callers.library},
          callers.exit, callers.site};
}

std::string calling_library() { return native_caller().library; }

Site call_site() {
  constexpr std::ptrdiff_t kFramesKeptAtEachEnd = 64;
  PythonStack stack = python_stack();
  drop_own_frames(stack.frames);
  if (std::ssize(stack.frames) > 2 * kFramesKeptAtEachEnd) {
    stack.frames.erase(stack.frames.begin() + kFramesKeptAtEachEnd,
                       stack.frames.end() - kFramesKeptAtEachEnd);
  }
  Site site{.frames = std::move(stack.frames),
            .library = calling_library(),
            .native_thread = stack.of_another_thread};
  if (const Frame* frame = site.user_frame()) site.source = source_line(*frame);
  return site;
}

}  // namespace moorage::guard
