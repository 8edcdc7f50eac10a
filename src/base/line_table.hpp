#pragma once

#include <cstdint>
#include <string_view>

// The source line of a Python instruction, from its code object's co_linetable. `instruction`
// counts two-byte code units. Any bytes are safe to pass.

namespace moorage {

/// For CPython 3.10.
[[nodiscard]] std::uint64_t line_in_pairs(std::string_view table, int first_line,
                                          std::int64_t instruction);
/// For CPython 3.11 and later.
[[nodiscard]] std::uint64_t line_in_locations(std::string_view table, int first_line,
                                              std::int64_t instruction);

}  // namespace moorage
