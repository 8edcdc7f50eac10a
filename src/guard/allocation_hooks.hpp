#pragma once

#include <cstdint>
#include <string_view>

// A program may overwrite the start of cuMemAlloc with a jump to a hook of its own, in order to
// free memory whenever one of its libraries asks for some. ComfyUI's aimdo does. The code that it
// overwrites is the guard's, since that is what a look-up gives it.

namespace moorage::guard {

/// The program is about to be given `function` for the driver's `symbol`.
void note_given_out(std::string_view symbol, void* function) noexcept;

/// As the members of `GuardLink` with these names.
[[nodiscard]] bool is_allocation_hooked() noexcept;
[[nodiscard]] bool ask_allocation_hook(std::uint64_t bytes) noexcept;

}  // namespace moorage::guard
