#pragma once

#include <string>

#include "front/view/run.hpp"

// What a run recorded with `--lines`, for the report and for other viewers.

namespace moorage::view {

/// Markup: the lines that keep growing and that hold most, and two flame graphs.
[[nodiscard]] std::string lines_card(const status::Profile& profile);

enum class Moment { peak, end };

/// A line of "frame;frame;frame bytes" for each stack, with its process as the first frame.
/// Empty if the run has no stacks.
[[nodiscard]] std::string folded_stacks(const Run& run, Moment moment);

}  // namespace moorage::view
