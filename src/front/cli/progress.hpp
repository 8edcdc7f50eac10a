#pragma once

#include <fmt/core.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <string>

namespace moorage::cli {

/// One line on a terminal, for a pass that takes more than a moment.
class Progress {
 public:
  explicit Progress(std::string label) : label_{std::move(label)} {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() {
    if (shown_) std::fputs("\r\x1b[K", stderr);
  }

  void show(double share) {
    const auto now = std::chrono::steady_clock::now();
    if (!on_terminal_ || now - last_ < std::chrono::milliseconds{200}) return;
    last_ = now;
    shown_ = true;
    fmt::print(stderr, "\r{}: {:.0f}%", label_, 100 * share);
  }

 private:
  std::string label_;
  bool on_terminal_ = isatty(STDERR_FILENO) != 0;
  bool shown_ = false;
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

}  // namespace moorage::cli
