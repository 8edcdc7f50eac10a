#pragma once

#include <sys/stat.h>

#include <utility>

#include "base/descriptor.hpp"

namespace moorage {

/// A descriptor that stays open inside a program, which may close it and then open a file of its
/// own under the same number. That file is neither used nor closed.
class KeptDescriptor {
 public:
  KeptDescriptor() = default;
  KeptDescriptor(const KeptDescriptor&) = delete;
  KeptDescriptor& operator=(const KeptDescriptor&) = delete;
  ~KeptDescriptor() { reset(); }

  /// -1 if the program has closed it.
  [[nodiscard]] int get() const { return identity_of(fd_) == identity_ ? fd_ : -1; }
  void reset(Descriptor fresh = {}) {
    if (const int old = get(); old >= 0) ::close(old);
    fd_ = fresh.release();
    identity_ = identity_of(fd_);
  }

 private:
  using Identity = std::pair<dev_t, ino_t>;
  static Identity identity_of(int fd) {
    struct stat file{};
    return fd >= 0 && fstat(fd, &file) == 0 ? Identity{file.st_dev, file.st_ino} : Identity{};
  }

  int fd_ = -1;
  Identity identity_;
};

}  // namespace moorage
