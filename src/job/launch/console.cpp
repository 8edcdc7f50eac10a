#include "job/launch/console.hpp"

#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <climits>

#include "base/bytes.hpp"

namespace moorage {

Console::Console(int fd) : fd_{fd}, is_terminal_{isatty(fd) == 1} {
  struct stat status{};
  is_file_ = fstat(fd, &status) == 0 && S_ISREG(status.st_mode);
}

bool Console::same_place(int other_fd) const {
  struct stat own{};
  struct stat other{};
  return fstat(fd_, &own) == 0 && fstat(other_fd, &other) == 0 && own.st_dev == other.st_dev &&
         own.st_ino == other.st_ino;
}

void Console::add(std::string_view bytes) {
  if (failed_ || bytes.empty()) return;
  erase_unfinished();
  queue_ += bytes;
  mid_line_ = bytes.back() != '\n';
}

void Console::add_line(std::string_view tag, std::string_view text) {
  if (mid_line_) add("\n");
  add(tag);
  add(text);
  add("\n");
}

void Console::set_unfinished(unsigned writer, std::string text) {
  if (!is_terminal_ || failed_) return;
  if (text.empty()) {
    unfinished_.erase(writer);
  } else {
    unfinished_[writer] = std::move(text);
  }
  if (!unfinished_.empty() && unfinished_.begin()->second == drawn_) return;
  erase_unfinished();
  if (unfinished_.empty()) return;
  drawn_ = unfinished_.begin()->second;
  // Wrapping is off meanwhile, because a line that wrapped could not be erased.
  queue_.append("\x1b[?7l").append(drawn_).append("\x1b[?7h");
}

void Console::erase_unfinished() {
  if (!drawn_.empty()) queue_ += "\r\x1b[K";
  drawn_.clear();
}

bool Console::is_backed_up() const { return queue_.size() - written_ > 256_KiB; }

int Console::flush() {
  // A pipe that polls as writable takes PIPE_BUF bytes without blocking, and in one piece.
  for (pollfd watch{fd_, POLLOUT, 0}; has_pending() && poll(&watch, 1, 0) > 0;) {
    std::string_view piece = std::string_view{queue_}.substr(written_);
    if (!is_file_ && piece.size() > PIPE_BUF) {
      const std::size_t line_end = piece.rfind('\n', PIPE_BUF - 1);
      piece = piece.substr(0, line_end == std::string_view::npos ? PIPE_BUF : line_end + 1);
    }
    const ssize_t count = write(fd_, piece.data(), piece.size());
    if (count < 0 && (errno == EINTR || errno == EAGAIN)) break;
    if (count < 0) {
      failed_ = true;
      written_ = queue_.size();
      return errno;
    }
    written_ += static_cast<std::size_t>(count);
  }
  if (written_ >= queue_.size() / 2) {
    queue_.erase(0, written_);
    written_ = 0;
  }
  return 0;
}

}  // namespace moorage
