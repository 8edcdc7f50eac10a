#include "base/size.hpp"

#include <fmt/core.h>

#include <charconv>
#include <cmath>

#include "base/error.hpp"
#include "base/text.hpp"

namespace moorage {
namespace {

constexpr long double kMostBytes = 0x1p60L;

/// "gb" and "g" are decimal; "gib" and "gi" are binary.
std::optional<long double> unit_bytes(std::string_view unit) {
  if (unit == "b") return 1;
  const std::size_t power = std::string_view{"kmgtp"}.find(unit.front());
  if (power == std::string_view::npos) return std::nullopt;
  unit.remove_prefix(1);
  if (unit.ends_with('b')) unit.remove_suffix(1);
  if (!unit.empty() && unit != "i") return std::nullopt;
  return std::pow(unit.empty() ? 1000.0L : 1024.0L, static_cast<long double>(power + 1));
}

/// Rounds down, but not where only binary fractions made 0.7 of 10 fall short of 7.
std::uint64_t whole_bytes(long double amount) { return static_cast<std::uint64_t>(amount + 1e-3L); }

}  // namespace

Size Size::parse(std::string_view text) {
  const auto refuse = [&](std::string_view fault) {
    return RequestError{fmt::format("{} {}", quote(text), fault)};
  };
  constexpr std::string_view kMalformed =
      "is not a size; write bytes such as 24GiB or 1e9, or a share such as 0.5 or 50%";

  const std::string clean = lower(trim(text));
  long double number = 0;
  const auto [end, error] = std::from_chars(clean.data(), clean.data() + clean.size(), number);
  if (error != std::errc{} || !std::isfinite(number) || std::signbit(number)) {
    throw refuse(kMalformed);
  }
  const std::string_view unit = trim(end);
  if (unit == "%") {
    if (number > 100) throw refuse("is more than the whole; write at most 100%");
    return {text, number / 100, true};
  }
  if (unit.empty()) {
    if (number == 1 && clean.find('.') == std::string::npos) {
      throw refuse("could be one byte or everything; write 100% or 1.0 for everything");
    }
    if (number > 0 && number <= 1) return {text, number, true};
    if (number != std::floor(number)) {
      throw refuse("is neither a share up to 1.0 nor a count of bytes; add a unit such as GiB");
    }
  } else if (const auto bytes = unit_bytes(unit)) {
    number *= *bytes;
  } else {
    throw refuse(kMalformed);
  }
  if (number > kMostBytes) throw refuse("is over 1 EiB; write a smaller size");
  return {text, number, false};
}

std::optional<std::uint64_t> Size::of(std::optional<std::uint64_t> whole) const {
  if (!is_share_) return whole_bytes(amount_);
  if (!whole) return std::nullopt;
  return whole_bytes(amount_ * static_cast<long double>(*whole));
}

}  // namespace moorage
