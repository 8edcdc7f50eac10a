#include "front/replay/line_reader.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/bytes.hpp"
#include "base/error.hpp"
#include "front/replay/xz.hpp"

namespace moorage {
namespace {

using namespace std::string_view_literals;

constexpr std::size_t kBlock = 64_KiB;

/// Reads until `bytes` have come or the input ends.
std::string read_up_to(const ByteSource& source, std::size_t bytes) {
  std::string text(bytes, '\0');
  std::size_t size = 0;
  while (size < bytes) {
    const std::size_t more = source(text.data() + size, bytes - size);
    if (more == 0) break;
    size += more;
  }
  text.resize(size);
  return text;
}

/// Everything that a log needs is ASCII; other characters become '?'.
ByteSource narrowed(ByteSource source, std::size_t low_byte) {
  return [source = std::move(source), low_byte](char* buffer, std::size_t capacity) {
    const std::string wide = read_up_to(source, capacity * 2);
    for (std::size_t i = 0; i < wide.size() / 2; ++i) {
      buffer[i] = wide[2 * i + 1 - low_byte] == 0 ? wide[2 * i + low_byte] : '?';
    }
    return wide.size() / 2;
  };
}

ByteSource decoded(ByteSource source) {
  std::string head = read_up_to(source, 6);
  if (head == "\3757zXZ\0"sv) {
    source = decompressed(prefixed(head, std::move(source)));
    head = read_up_to(source, 6);
  }
  if (head.starts_with("\x1F\x8B") || head.starts_with("PK\3\4")) {
    throw RequestError{"it is a gzip, zip or spreadsheet file; unpack it, or save it as CSV"};
  }
  if (head.starts_with("\xFF\xFE") || head.starts_with("\xFE\xFF")) {
    return narrowed(prefixed(head.substr(2), std::move(source)), head[0] == '\xFF' ? 0 : 1);
  }
  return prefixed(head.starts_with("\xEF\xBB\xBF") ? head.substr(3) : head, std::move(source));
}

}  // namespace

ByteSource prefixed(std::string head, ByteSource rest) {
  return
      [head = std::move(head), rest = std::move(rest)](char* buffer, std::size_t capacity) mutable {
        if (head.empty()) return rest(buffer, capacity);
        const std::size_t size = head.copy(buffer, capacity);
        head.erase(0, size);
        return size;
      };
}

LineReader::LineReader(ByteSource source)
    : source_{decoded(std::move(source))}, block_(kBlock, '\0') {}

std::optional<std::string_view> LineReader::next() {
  if (std::exchange(after_return_, false) && (position_ < buffer_.size() || refill()) &&
      buffer_[position_] == '\n') {
    ++position_;
  }
  for (;;) {
    const std::string_view rest = std::string_view{buffer_}.substr(position_);
    const auto* end = std::ranges::find_if(rest, [](char c) { return c == '\n' || c == '\r'; });
    const auto size = static_cast<std::size_t>(end - rest.begin());
    if (size > kLongestLine) {
      throw RequestError{fmt::format("line {} is longer than {} bytes, so this is not a log",
                                     number_ + 1, kLongestLine)};
    }
    unfinished_ = end == rest.end();
    if (unfinished_ && refill()) continue;
    if (unfinished_ && size == 0) return std::nullopt;

    const std::string_view line = std::string_view{buffer_}.substr(position_, size);
    after_return_ = !unfinished_ && buffer_[position_ + size] == '\r';
    position_ += size + (unfinished_ ? 0 : 1);
    ++number_;
    return line;
  }
}

bool LineReader::refill() {
  buffer_.erase(0, std::exchange(position_, 0));
  const std::size_t kept = buffer_.size();
  buffer_.append(block_.data(), source_(block_.data(), block_.size()));
  return buffer_.size() > kept;
}

}  // namespace moorage
