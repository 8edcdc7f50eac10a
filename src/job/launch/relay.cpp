#include "job/launch/relay.hpp"

#include <algorithm>

#include "base/bytes.hpp"
#include "base/text.hpp"

namespace moorage {
namespace {

constexpr std::size_t kLongestLine = 1_MiB;  // A longer one is broken, to bound our memory.
constexpr std::size_t kLongestUnfinished = 1_KiB;
constexpr std::size_t kTailBytes = 4_KiB;
constexpr std::size_t kTailLines = 10;

std::string without_colours(std::string_view line) {
  std::string text;
  for (std::size_t at = 0; at < line.size(); ++at) {
    if (line.substr(at).starts_with("\x1b[")) {
      at = std::min(line.find_first_not_of("0123456789;?", at + 2), line.size());
    } else {
      text += line[at] == '\t' ? ' ' : line[at];
    }
  }
  return text;
}

}  // namespace

void Relay::take(std::string_view bytes) {
  if (tag_.empty()) {
    console_->add(bytes);
    return;
  }
  while (!bytes.empty()) {
    const std::size_t feed = bytes.find('\n');
    const std::size_t end = std::min(bytes.substr(0, feed).find('\r'), feed);
    line_ += bytes.substr(0, end);
    if (end == std::string_view::npos) break;
    if (bytes[end] == '\n') {
      end_line();
    } else {
      end_frame();
    }
    bytes.remove_prefix(end + 1);
  }
  if (line_.size() > kLongestLine) end_line();
  const std::string_view shown =
      std::string_view{line_.empty() ? frame_ : line_}.substr(0, kLongestUnfinished);
  console_->set_unfinished(writer_, trim(shown).empty() ? "" : tag_ + std::string{shown});
}

void Relay::end_frame() {
  if (line_.empty()) return;
  if (!console_->is_terminal() && !trim(line_).empty()) console_->add_line(tag_, line_);
  frame_ = std::move(line_);
  line_.clear();
}

void Relay::end_line() {
  if (!line_.empty() || frame_.empty()) {
    console_->add_line(tag_, line_);
  } else if (console_->is_terminal()) {
    console_->add_line(tag_, frame_);
  }
  line_.clear();
  frame_.clear();
}

void Relay::finish() {
  if (!line_.empty() || !trim(frame_).empty()) end_line();
  console_->set_unfinished(writer_, "");
}

void Tail::take(std::string_view bytes) {
  bytes_ += bytes.substr(excess(bytes.size(), kTailBytes));
  bytes_.erase(0, excess(bytes_.size(), kTailBytes));
}

std::vector<std::string> Tail::lines() const {
  std::vector<std::string> lines;
  for (std::string_view line : split(bytes_, '\n')) {
    while (line.ends_with('\r')) line.remove_suffix(1);
    const std::string text = without_colours(split(line, '\r').back());
    if (!trim(text).empty()) lines.push_back(printable(text));
  }
  lines.erase(lines.begin(), lines.end() - std::min<std::ptrdiff_t>(std::ssize(lines), kTailLines));
  return lines;
}

}  // namespace moorage
