#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace moorage {

struct Frame {
  std::string file;
  std::uint64_t line = 0;
  std::string function;  ///< "<module>" for a file that is being imported or run.

  bool operator==(const Frame&) const = default;
};

/// Where in a program something happened.
struct Site {
  std::vector<Frame> frames;  ///< The Python stack, outermost first, without the import machinery.
  std::string source;         ///< The text of `user_frame()`'s line.
  std::string library;        ///< File name of the native library that made the call.
  /// The call came from a thread with no Python stack; `frames` is where Python was meanwhile.
  bool native_thread = false;

  /// The innermost frame outside Python's own library and the installed packages, or null.
  [[nodiscard]] const Frame* user_frame() const;
  /// The innermost frame in an installed package, below the user's line; or null.
  [[nodiscard]] const Frame* package_frame() const;
  /// The line reached in each file that was being imported or run, outermost first.
  [[nodiscard]] std::vector<Frame> imports() const;
  bool operator==(const Site&) const = default;
};

/// Whether the frame is outside Python's own library and the installed packages.
[[nodiscard]] bool is_users(const Frame& frame);
/// The text of the frame's line, as its file has it now; or "".
[[nodiscard]] std::string source_line(const Frame& frame);
/// "train.py:3" in full, or from the package's name on for an installed file.
[[nodiscard]] std::string place_of(const Frame& frame);
/// The installed package that a frame is in, such as "torch"; or "".
[[nodiscard]] std::string package_of(const Frame& frame);

/// Whether the library's job is to move data between GPUs, for which it opens their contexts.
[[nodiscard]] bool is_communication_library(std::string_view file_name);

}  // namespace moorage
