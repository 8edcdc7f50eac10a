#pragma once

#include <sys/resource.h>

#include <algorithm>

namespace moorage {

/// While it lives, this process may open `more` further descriptors, if its hard limit allows.
class RaisedFileLimit {
 public:
  explicit RaisedFileLimit(rlim_t more) {
    getrlimit(RLIMIT_NOFILE, &before_);
    const rlimit raised{std::min(before_.rlim_cur + more, before_.rlim_max), before_.rlim_max};
    setrlimit(RLIMIT_NOFILE, &raised);
  }
  RaisedFileLimit(const RaisedFileLimit&) = delete;
  RaisedFileLimit& operator=(const RaisedFileLimit&) = delete;
  ~RaisedFileLimit() { setrlimit(RLIMIT_NOFILE, &before_); }

  /// What children should have: a program that uses `select` relies on a low limit.
  [[nodiscard]] int before() const { return static_cast<int>(before_.rlim_cur); }

 private:
  rlimit before_{};
};

}  // namespace moorage
