#include "front/cli/printing.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstdio>

namespace moorage::cli {

std::string format_table(const std::vector<Row>& rows) {
  std::vector<std::size_t> widths(rows.front().size());
  for (std::size_t column = 0; column < widths.size(); ++column) {
    for (std::size_t row = 1; row < rows.size(); ++row) {
      widths[column] = std::max(widths[column], rows[row].at(column).size());
    }
    if (widths[column] > 0) widths[column] = std::max(widths[column], rows.front()[column].size());
  }
  std::string text;
  for (const Row& row : rows) {
    for (std::size_t column = 0; column < widths.size(); ++column) {
      if (widths[column] == 0) continue;
      text += fmt::format("{:{}}  ", row[column].empty() ? "-" : row[column], widths[column]);
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

void say(std::string_view message) {
  std::fputs(fmt::format("moorage: {}\n", message).c_str(), stderr);
}

void warn(const std::vector<std::string>& warnings) {
  for (const std::string& warning : warnings) say("warning: " + warning);
}

}  // namespace moorage::cli
