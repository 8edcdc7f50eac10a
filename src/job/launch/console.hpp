#pragma once

#include <map>
#include <string>
#include <string_view>

namespace moorage {

/// Standard output or standard error, written without blocking the event loop. The descriptor is
/// shared with other processes, so its own mode is left alone.
class Console {
 public:
  explicit Console(int fd);

  [[nodiscard]] int descriptor() const { return fd_; }
  [[nodiscard]] bool is_terminal() const { return is_terminal_; }
  /// Whether both end in one file, pipe or terminal, where only one queue keeps lines whole.
  [[nodiscard]] bool same_place(int other_fd) const;

  void add(std::string_view bytes);
  /// Starts a new line first, if the bytes before did not end one.
  void add_line(std::string_view tag, std::string_view text);
  /// On a terminal, sets what a writer has of an unfinished line, such as a progress bar. That of
  /// the lowest `writer` stays below the finished lines. Empty text removes it.
  void set_unfinished(unsigned writer, std::string text);

  [[nodiscard]] bool has_pending() const { return written_ < queue_.size(); }
  /// While this holds, writers should wait.
  [[nodiscard]] bool is_backed_up() const;
  /// Writes what the reader will take now. Returns `errno` of a failed write, else 0; after a
  /// failure, everything is discarded.
  [[nodiscard]] int flush();

 private:
  void erase_unfinished();

  int fd_;
  bool is_terminal_;
  bool is_file_ = false;
  bool failed_ = false;
  bool mid_line_ = false;
  std::string queue_;
  std::size_t written_ = 0;
  std::map<unsigned, std::string> unfinished_;
  std::string drawn_;
};

}  // namespace moorage
