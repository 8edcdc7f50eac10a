#pragma once

#include <fcntl.h>
#include <sys/stat.h>

#include <array>
#include <climits>
#include <string>
#include <utility>

#include "base/descriptor.hpp"

namespace moorage {

/// A file that stays open for appending, inside a program that may close every descriptor and then
/// open a file of its own under the same number. Not thread-safe.
class KeptFile {
 public:
  KeptFile() = default;
  KeptFile(const KeptFile&) = delete;
  KeptFile& operator=(const KeptFile&) = delete;
  ~KeptFile() { close(); }

  /// `flags` and `mode` are as for `open`. False, with `errno`, if that fails.
  bool open(const std::string& path, int flags, mode_t mode) {
    close();
    file_.reset(::open(path.c_str(), flags | O_WRONLY | O_APPEND | O_CLOEXEC, mode));
    if (!file_) return false;
    std::array<char, PATH_MAX> folder{};
    const bool is_relative = !path.starts_with('/') && getcwd(folder.data(), folder.size());
    path_ = is_relative ? folder.data() + ('/' + path) : path;
    identity_ = identity_of(file_.get());
    return true;
  }
  void close() {
    if (identity_of(file_.get()) != identity_) file_.release();
    file_.reset();
  }
  explicit operator bool() const { return static_cast<bool>(file_); }

  /// Opens it again if the program has closed it. Negative if that fails.
  [[nodiscard]] int descriptor() {
    if (file_ && identity_of(file_.get()) != identity_) open(std::string{path_}, 0, 0);
    return file_.get();
  }

 private:
  using Identity = std::pair<dev_t, ino_t>;
  static Identity identity_of(int fd) {
    struct stat file{};
    return fd >= 0 && fstat(fd, &file) == 0 ? Identity{file.st_dev, file.st_ino} : Identity{};
  }

  std::string path_;
  Descriptor file_;
  Identity identity_;
};

}  // namespace moorage
