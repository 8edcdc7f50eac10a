#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "base/site.hpp"
#include "runtime/reports/holdings.hpp"

// From a whole stack to a short one, and the line to name. Frames are outermost first.

namespace moorage::lines {

/// Whether the frame is the user's: neither Python's, an installed package's nor moorage's.
[[nodiscard]] bool is_programs(const Frame& frame);

/// `elsewhere` says that a native thread allocated while a Python thread was in these frames.
[[nodiscard]] Stack python_stack_of(std::vector<Frame> frames, std::string_view library,
                                    bool elsewhere);

/// Fills in the calling thread's return addresses, innermost first, and returns those it filled.
[[nodiscard]] std::span<std::uintptr_t> native_calls(std::span<std::uintptr_t> room);
/// It takes the loader's lock, so call it with no lock held.
[[nodiscard]] Stack native_stack_of(std::span<const std::uintptr_t> calls,
                                    std::string_view library);

}  // namespace moorage::lines
