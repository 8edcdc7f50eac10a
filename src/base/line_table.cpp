#include "base/line_table.hpp"

#include <algorithm>

namespace moorage {
namespace {

/// Six bits to a byte, lowest first; bit 6 means more; the value's lowest bit is its sign.
std::int64_t signed_varint(std::string_view bytes) {
  std::int64_t value = 0;
  int shift = 0;
  for (const char byte : bytes.substr(0, 6)) {
    value |= std::int64_t{byte & 0x3f} << shift;
    shift += 6;
    if ((byte & 0x40) == 0) break;
  }
  return (value & 1) != 0 ? -(value >> 1) : value >> 1;
}

std::uint64_t at_least_zero(std::int64_t line) {
  return static_cast<std::uint64_t>(std::max<std::int64_t>(line, 0));
}

}  // namespace

std::uint64_t line_in_pairs(std::string_view table, int first_line, std::int64_t instruction) {
  constexpr signed char kNoLine = -128;
  std::int64_t line = first_line;
  // Each pair is a length in bytes of code, and how far its line is from the last.
  std::int64_t end = 0;
  for (; table.size() >= 2 && end / 2 <= instruction; table.remove_prefix(2)) {
    end += static_cast<unsigned char>(table[0]);
    if (static_cast<signed char>(table[1]) != kNoLine) line += static_cast<signed char>(table[1]);
  }
  return at_least_zero(line);
}

std::uint64_t line_in_locations(std::string_view table, int first_line, std::int64_t instruction) {
  std::int64_t line = first_line;
  // Only an entry's first byte has the top bit. It holds the entry's form and its length in code
  // units; the bytes after it hold columns, and in forms 13 and 14 the line's distance before them.
  std::int64_t end = 0;
  for (; !table.empty() && end <= instruction; table.remove_prefix(1)) {
    const auto byte = static_cast<unsigned char>(table.front());
    if ((byte & 0x80) == 0) continue;
    end += (byte & 7) + 1;
    const int form = byte >> 3 & 15;
    if (form >= 10 && form <= 12) line += form - 10;
    if (form == 13 || form == 14) line += signed_varint(table.substr(1));
  }
  return at_least_zero(line);
}

}  // namespace moorage
