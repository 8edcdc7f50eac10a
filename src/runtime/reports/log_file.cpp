#include "runtime/reports/log_file.hpp"

#include <fcntl.h>
#include <fmt/core.h>

#include <cerrno>
#include <ctime>
#include <filesystem>

#include "base/bytes.hpp"
#include "base/files.hpp"
#include "base/text.hpp"

namespace moorage::runtime {

LogFile::LogFile(const Kind& kind, const std::string& folder, int device) : kind_{kind} {
  std::error_code reported_by_open;
  std::filesystem::create_directories(folder, reported_by_open);
  // Process ids repeat between machines and containers; an earlier log is never overwritten.
  for (int copy = 1; !file_; ++copy) {
    path_ = fmt::format("{}/{}-{}{}.dev{}.{}", folder, kind.stem, getpid(),
                        copy > 1 ? fmt::format("-{}", copy) : "", device, kind.extension);
    if (!file_.open(path_, O_CREAT | O_EXCL, 0644) && errno != EEXIST) break;
  }
  if (!file_) give_up();
}

void LogFile::add(std::string_view rows) {
  const std::lock_guard lock{mutex_};
  if (!file_) return;
  buffer_ += rows;
  // A killed process loses at most the last second in which it wrote.
  const std::time_t second = std::time(nullptr);
  if (buffer_.size() >= 64_KiB || second != flushed_second_) flush_locked();
  flushed_second_ = second;
}

void LogFile::flush() {
  const std::lock_guard lock{mutex_};
  flush_locked();
}

void LogFile::flush_locked() {
  if (file_ && append_within(file_.descriptor(), buffer_, kind_.most_bytes) != 0) give_up();
  buffer_.clear();
}

void LogFile::give_up() {
  const std::string reason = std::generic_category().message(errno);
  write_quietly(STDERR_FILENO, fmt::format("moorage: the {} {} stops here: {}\n", kind_.title,
                                           printable(path_), reason));
  file_.close();
}

}  // namespace moorage::runtime
