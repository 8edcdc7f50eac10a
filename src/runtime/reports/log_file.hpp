#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/kept_file.hpp"
#include "base/mutex.hpp"

namespace moorage::runtime {

/// A file of rows for one pool. One that cannot be written stops with one notice; it never fails
/// the program. Thread-safe.
class LogFile {
 public:
  struct Kind {
    const char* title;  ///< For the notice.
    const char* stem;
    const char* extension;
    /// A log that was forgotten must not fill the disk that checkpoints need.
    std::size_t most_bytes;
  };
  /// Writes `<stem>-<process id>.dev<device>.<extension>` in `folder`.
  LogFile(const Kind& kind, const std::string& folder, int device);

  void add(std::string_view rows);
  void flush();

 private:
  void flush_locked();
  void give_up();

  Kind kind_;
  Mutex<Rank::leaf> mutex_;
  std::string path_;
  KeptFile file_;
  std::string buffer_;
  std::int64_t flushed_second_ = 0;
};

}  // namespace moorage::runtime
