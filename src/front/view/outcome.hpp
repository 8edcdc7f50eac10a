#pragma once

#include <string>

#include "front/view/chart.hpp"
#include "front/view/run.hpp"

// The top of the report: why the job ended, and all ranks at a glance.

namespace moorage::view {

/// How one attempt of one rank ended.
struct Fate {
  enum class Kind { unknown, succeeded, failed, stopped };

  Kind kind{};
  std::string text;  ///< Safe in a page.
};

[[nodiscard]] Fate fate_of(const Run& run, std::uint64_t rank, std::uint64_t restarts);
/// That of the rank that the process belongs to.
[[nodiscard]] Fate fate_of(const Run& run, const Timeline& timeline);

[[nodiscard]] std::string shortage_callout(const Shortage& shortage);
[[nodiscard]] std::string outcome_section(const Run& run);
[[nodiscard]] std::string overview_section(const Run& run, const Palette& palette);

}  // namespace moorage::view
