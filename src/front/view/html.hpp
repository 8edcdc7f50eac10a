#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace moorage::view {

/// All text from a run directory passes through here.
[[nodiscard]] std::string escaped(std::string_view text);
/// `html` is markup, and `style` holds classes of report.css.
[[nodiscard]] std::string element(std::string_view tag, std::string_view html,
                                  std::string_view style = {});
/// As `element`, taking up `part` of the width of its parent, which stands for `whole`.
[[nodiscard]] std::string share_element(std::string_view tag, std::string_view html,
                                        std::string_view style, std::uint64_t part,
                                        std::uint64_t whole);

}  // namespace moorage::view
