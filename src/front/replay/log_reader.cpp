#include "front/replay/log_reader.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <utility>

#include "base/error.hpp"
#include "base/text.hpp"

namespace moorage {
namespace {

/// Far above any GPU, and low enough that sums cannot overflow before memory runs out.
constexpr std::uint64_t kLargestBlock = std::uint64_t{1} << 44;

/// Without white space, no-break spaces included.
std::string_view stripped(std::string_view cell) {
  constexpr std::string_view kNoBreak = "\xC2\xA0";
  cell = trim(cell);
  if (cell.starts_with(kNoBreak)) cell.remove_prefix(kNoBreak.size());
  if (cell.ends_with(kNoBreak)) cell.remove_suffix(kNoBreak.size());
  return cell;
}

/// No cell that we read can hold a quote or a line break, so those need no decoding.
void split_cells(std::string_view line, char separator, std::vector<std::string_view>& cells) {
  cells.clear();
  bool quoted = false;
  for (std::size_t start = 0, at = 0; at <= line.size(); ++at) {
    if (at < line.size() && line[at] == '"') quoted = !quoted;
    if (at < line.size() && (quoted || line[at] != separator)) continue;
    std::string_view cell = stripped(line.substr(start, at - start));
    if (cell.size() >= 2 && cell.front() == '"' && cell.back() == '"') {
      cell = stripped(cell.substr(1, cell.size() - 2));
    }
    cells.push_back(cell);
    start = at + 1;
  }
}

bool is_word(std::string_view cell, std::string_view word) {
  return std::ranges::equal(cell, word, {}, [](unsigned char c) { return std::tolower(c); });
}

std::optional<std::uint64_t> parse_pointer(std::string_view cell) {
  if (is_word(cell, "(nil)") || cell == "0") return 0;
  if (!is_word(cell.substr(0, 2), "0x")) return std::nullopt;
  return parse_unsigned(cell.substr(2), 16);
}

/// Digits, perhaps grouped in threes and followed by decimal zeros. A whole number of bytes makes
/// "1.234" and "1,234" unambiguous; "1.000" is read as grouped too.
std::optional<std::uint64_t> parse_size(std::string_view cell) {
  if (const auto plain = parse_unsigned(cell)) return plain;
  for (const std::string_view zeros : {".00", ",00", ".0", ",0"}) {
    if (!cell.ends_with(zeros)) continue;
    cell.remove_suffix(zeros.size());
    break;
  }
  if (const auto plain = parse_unsigned(cell)) return plain;
  for (const std::string_view mark : {",", ".", " ", "'", "\xC2\xA0", "\xE2\x80\xAF", "\xA0"}) {
    const std::size_t first = cell.find(mark);
    if (first == 0 || first > 3 || cell.front() == '0') continue;
    std::string digits{cell.substr(0, first)};
    std::string_view rest = cell.substr(first);
    for (; rest.starts_with(mark) && rest.size() >= mark.size() + 3;
         rest.remove_prefix(mark.size() + 3)) {
      digits += rest.substr(mark.size(), 3);
    }
    if (rest.empty()) return parse_unsigned(digits);
  }
  return std::nullopt;
}

}  // namespace

LogReader::LogReader(ByteSource source) : lines_{std::move(source)} {
  while (lines_.number() < kMostTitleLines) {
    const auto line = lines_.next();
    if (!line) break;
    if (take_header(*line)) return;
  }
  if (lines_.number() == 0) throw RequestError{"it is empty; record the job again"};
  throw RequestError{fmt::format(
      "no header names Action, Pointer and Size in the first {} lines; an allocation log starts "
      "with Thread,Time,Action,Pointer,Size,Stream",
      kMostTitleLines)};
}

bool LogReader::take_header(std::string_view line) {
  for (const char separator : {',', ';', '\t', '|'}) {
    split_cells(line, separator, cells_);
    const auto column = [&](std::string_view name) -> std::optional<std::size_t> {
      const auto cell =
          std::ranges::find_if(cells_, [&](auto text) { return is_word(text, name); });
      if (cell == cells_.end()) return std::nullopt;
      return cell - cells_.begin();
    };
    const auto action = column("action");
    const auto pointer = column("pointer");
    const auto size = column("size");
    if (!action || !pointer || !size) continue;
    separator_ = separator;
    columns_ = {*action, *pointer, *size, column("stream")};
    return true;
  }
  return false;
}

std::optional<Operation> LogReader::next() {
  while (const auto line = lines_.next()) {
    try {
      if (const auto operation = take_row(*line)) return operation;
    } catch (const RequestError&) {
      // A process that was killed leaves its last row cut short.
      if (!lines_.was_unfinished() || cells_.size() > columns_.stream.value_or(columns_.size))
        throw;
      cut_line_ = lines_.number();
    }
  }
  return std::nullopt;
}

std::optional<Operation> LogReader::take_row(std::string_view line) {
  split_cells(line, separator_, cells_);
  if (std::ranges::all_of(cells_, &std::string_view::empty)) return std::nullopt;
  const std::size_t needed =
      std::max({columns_.action, columns_.pointer, columns_.size, columns_.stream.value_or(0)}) + 1;
  if (cells_.size() < needed) {
    refuse("the row", line, fmt::format("it needs {} cells; mend or remove it", needed));
  }
  const std::string_view action = cells_[columns_.action];
  if (is_word(action, "action")) return std::nullopt;  // Logs joined end to end.
  if (is_word(action, "allocate failure")) {
    ++failures_;
    return std::nullopt;
  }
  const bool allocates = is_word(action, "allocate");
  if (!allocates && !is_word(action, "free")) {
    refuse("Action", action, "use allocate, free or allocate failure");
  }
  const auto pointer = parse_pointer(cells_[columns_.pointer]);
  if (!pointer) refuse("Pointer", cells_[columns_.pointer], "write it in hexadecimal, after 0x");
  const auto bytes = parse_size(cells_[columns_.size]);
  if (!bytes || *bytes > kLargestBlock) {
    refuse("Size", cells_[columns_.size],
           "give whole bytes, up to 16 TiB; in a spreadsheet, show the column as plain numbers");
  }
  if (*pointer == 0 || (allocates && *bytes == 0)) return std::nullopt;

  Operation operation{.line = lines_.number()};
  if (columns_.stream) operation.stream = stream_number(cells_[*columns_.stream]);
  if (!allocates) {
    const auto block = live_.extract(*pointer);
    if (!block) {
      ++unmatched_frees_;
      return std::nullopt;
    }
    live_bytes_ -= block.mapped().bytes;
    operation.slot = spare_slots_.emplace_back(block.mapped().slot);
    return operation;
  }

  operation.bytes = *bytes;
  operation.slot = spare_slots_.empty() ? slots_ : spare_slots_.back();
  const auto [block, is_new] = live_.try_emplace(*pointer, *bytes, operation.line, operation.slot);
  if (!is_new) {
    refuse(
        "Pointer", cells_[columns_.pointer],
        fmt::format("it is still allocated from line {}; a row is missing, or the rows were sorted",
                    block->second.line));
  }
  if (spare_slots_.empty()) {
    ++slots_;
  } else {
    spare_slots_.pop_back();
  }
  peak_live_bytes_ = std::max(peak_live_bytes_, live_bytes_ += *bytes);
  return operation;
}

std::uint32_t LogReader::stream_number(std::string_view text) {
  // Handle 1 is another name for the default stream.
  const auto handle = parse_pointer(text);
  if (text.empty() || (handle && *handle <= 1)) return 0;
  if (const auto known = streams_.find(text); known != streams_.end()) return known->second;
  if (streams_.size() + 1 >= kMostStreams) {
    return static_cast<std::uint32_t>(1 + std::hash<std::string_view>{}(text) % (kMostStreams - 1));
  }
  return streams_.emplace(text, streams_.size() + 1).first->second;
}

void LogReader::refuse(std::string_view column, std::string_view value,
                       std::string_view remedy) const {
  throw RequestError{
      fmt::format("line {}: {} is {}; {}", lines_.number(), column, quote(value), remedy)};
}

std::vector<std::string> LogReader::warnings() const {
  std::vector<std::string> all;
  if (unmatched_frees_ > 0) {
    all.push_back(fmt::format("frees left out, of blocks that the log never allocated: {}",
                              unmatched_frees_));
  }
  if (failures_ > 0) {
    all.push_back(
        fmt::format("allocations left out, which failed when the log was made: {}", failures_));
  }
  if (cut_line_ > 0) all.push_back(fmt::format("left out line {}, which is cut short", cut_line_));
  return all;
}

}  // namespace moorage
