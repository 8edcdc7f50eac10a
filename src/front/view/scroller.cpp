#include "front/view/scroller.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "base/bytes.hpp"
#include "front/view/workers_table.hpp"

namespace moorage::view {

std::string Scroller::draw(const Snapshot& snapshot, const Screen& screen) {
  const std::size_t room = std::max<std::size_t>(screen.rows, 2) - 1;
  std::vector<Line> all = table_lines(snapshot, screen.columns, true);
  detail_ = chosen_detail_.value_or(all.size() <= room);
  if (!detail_) all = table_lines(snapshot, screen.columns, false);
  const std::size_t hidden = excess(all.size(), room);
  first_line_ = std::min(first_line_, hidden);
  page_ = std::max<std::size_t>(room, 2) - 1;

  const auto first = all.begin() + static_cast<std::ptrdiff_t>(first_line_);
  std::vector<Line> shown{first, first + static_cast<std::ptrdiff_t>(std::min(room, all.size()))};
  // A heading that has scrolled away takes the top line, so that the columns keep their names.
  const auto heading = std::find_if(std::make_reverse_iterator(first + 1), all.rend(),
                                    [](const Line& line) { return line.is_heading; });
  if (heading != all.rend() && room > 1) shown.front() = *heading;

  std::string keys = fmt::format("q quit   d {} details", detail_ ? "hide" : "show");
  if (hidden > 0) {
    keys += fmt::format("   arrows, PgUp, PgDn scroll   lines {}-{} of {}", first_line_ + 1,
                        first_line_ + room, all.size());
  }
  if (screen.rows > 1) shown.push_back({keys, "7"});
  return paint(shown, screen);
}

bool Scroller::press(std::string_view keys) {
  constexpr std::size_t kLongestSequence = 16;
  for (const char key : keys) {
    // Terminals send ESC, then [ or O, then digits and semicolons, then one other character.
    const bool opens = sequence_.size() == 1 && (key == '[' || key == 'O');
    const bool goes_on = sequence_.size() > 1 && sequence_.size() < kLongestSequence &&
                         ((key >= '0' && key <= '9') || key == ';');
    if (key == '\x1b') {
      sequence_ = key;
    } else if (opens || goes_on) {
      sequence_ += key == 'O' ? '[' : key;
    } else if (sequence_.size() > 1) {
      act_on(sequence_.substr(1) + key);
      sequence_.clear();
    } else if (key == 'q' || key == 'Q') {
      return false;
    } else {
      act_on({&key, 1});
      sequence_.clear();
    }
  }
  return true;
}

void Scroller::act_on(std::string_view key) {
  const auto is = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::count(names, key) > 0;
  };
  if (is({"j", "[B"})) ++first_line_;
  if (is({"k", "[A"})) first_line_ = excess(first_line_, 1);
  if (is({" ", "[6~"})) first_line_ += page_;
  if (is({"b", "[5~"})) first_line_ = excess(first_line_, page_);
  if (is({"g", "[H", "[1~", "[7~"})) first_line_ = 0;
  if (is({"G", "[F", "[4~", "[8~"})) first_line_ = SIZE_MAX / 2;  // Drawing cuts it back.
  if (is({"d"})) chosen_detail_ = detail_ = !detail_;
}

}  // namespace moorage::view
