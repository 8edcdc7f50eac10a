#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace moorage::cli {

using Row = std::vector<std::string>;

/// Aligned columns, the first row being the heading. A column that is empty below it is left out.
[[nodiscard]] std::string format_table(const std::vector<Row>& rows);

/// "moorage: " and `message`, on standard error.
void say(std::string_view message);
void warn(const std::vector<std::string>& warnings);

}  // namespace moorage::cli
