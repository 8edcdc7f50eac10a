#include "base/bytes.hpp"

#include <fmt/core.h>

#include <array>

namespace moorage {

std::string format_bytes(std::uint64_t bytes) {
  if (bytes < 1_KiB) return fmt::format("{} B", bytes);
  static constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double value = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  // The threshold is what two decimals would round up to 1024.00.
  for (; value >= 1023.995; ++unit) value /= 1024;
  return fmt::format("{:.2f} {}", value, kUnits.at(unit));
}

}  // namespace moorage
