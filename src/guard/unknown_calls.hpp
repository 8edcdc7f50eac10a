#pragma once

// Entry points that are newer than the table. Finding one changes nothing. A call to one counts as
// a launch that may touch anything, on any stream.

namespace moorage::guard {

/// The function to call in place of `real`, whose signature is not known. `symbol` may be a plain
/// name.
[[nodiscard]] void* around_unknown(const char* symbol, void* real) noexcept;

/// The program may now make contexts, captures and work unseen, so no page moves again.
void note_missed(const char* why) noexcept;

}  // namespace moorage::guard
