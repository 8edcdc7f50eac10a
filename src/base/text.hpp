#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace moorage {

[[nodiscard]] std::string_view trim(std::string_view text);
/// ASCII only, whatever the locale.
[[nodiscard]] std::string lower(std::string_view text);

/// Every piece as it is, so there is always at least one.
[[nodiscard]] std::vector<std::string_view> split(std::string_view text, char separator);
/// A comma-separated list as people type it: entries trimmed, blank ones dropped.
[[nodiscard]] std::vector<std::string> split_list(std::string_view text);
[[nodiscard]] std::string join(const std::vector<std::string>& pieces, std::string_view separator);

/// The whole of `text` as digits, or nothing.
[[nodiscard]] std::optional<std::uint64_t> parse_unsigned(std::string_view text, int base = 10);

/// A device's UUID as nvidia-smi writes it, without the "GPU-" or "MIG-".
[[nodiscard]] std::string format_uuid(std::span<const char, 16> bytes);

/// Valid UTF-8 that cannot steer a terminal: control characters and stray bytes become `\xNN`.
[[nodiscard]] std::string printable(std::string_view text);
/// A user's value for a message: printable, in quotes, and cut short if it is very long.
[[nodiscard]] std::string quote(std::string_view text);

}  // namespace moorage
