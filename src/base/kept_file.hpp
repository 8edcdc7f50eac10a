#pragma once

#include <fcntl.h>

#include <array>
#include <climits>
#include <string>
#include <utility>

#include "base/kept_descriptor.hpp"

namespace moorage {

/// A file that stays open for appending, even if the program closes it. Not thread-safe.
class KeptFile {
 public:
  /// `flags` and `mode` are as for `open`. False, with `errno`, if that fails.
  bool open(const std::string& path, int flags, mode_t mode) {
    Descriptor opened{::open(path.c_str(), flags | O_WRONLY | O_APPEND | O_CLOEXEC, mode)};
    if (!opened) return false;
    std::array<char, PATH_MAX> folder{};
    const bool is_relative =
        !path.starts_with('/') && getcwd(folder.data(), folder.size()) != nullptr;
    path_ = is_relative ? folder.data() + ('/' + path) : path;
    file_.reset(std::move(opened));
    return true;
  }
  void close() {
    file_.reset();
    path_.clear();
  }
  explicit operator bool() const { return !path_.empty(); }

  /// Negative if it had to be opened again, and that failed.
  [[nodiscard]] int descriptor() {
    const int fd = file_.get();
    return fd < 0 && *this && open(std::string{path_}, 0, 0) ? file_.get() : fd;
  }

 private:
  std::string path_;  ///< Absolute.
  KeptDescriptor file_;
};

}  // namespace moorage
