#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace moorage {

/// An amount of memory as a user gives it: bytes, or a share of some whole.
class Size {
 public:
  /// Reads "24GiB", "24 gb", "1e9", "0.5" or "50%". Throws `RequestError`.
  [[nodiscard]] static Size parse(std::string_view text);

  /// In bytes; nothing if this is a share and the whole is unknown.
  [[nodiscard]] std::optional<std::uint64_t> of(std::optional<std::uint64_t> whole) const;
  [[nodiscard]] bool is_share() const { return is_share_; }
  /// As the user wrote it.
  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  Size(std::string_view text, long double amount, bool is_share)
      : text_{text}, amount_{amount}, is_share_{is_share} {}

  std::string text_;
  long double amount_;
  bool is_share_;
};

}  // namespace moorage
