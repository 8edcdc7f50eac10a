#pragma once

#include <cstdint>

// The driver gives freed memory back to the GPU at once, where another process can have it. The
// pool keeps it, to be fast, so a thread returns what native code has freed and then left unused.
namespace moorage::native {

/// Starts the thread if an origin has enough in use to matter.
void watch_for_unused_memory(std::uint64_t used_bytes);

/// Returns `bytes`, or has the thread do so when the GPU has caught up. Call it with no lock.
void return_now(int device, std::uint64_t bytes);
/// Forgets what was left to return.
void forgive_debt(int device);

}  // namespace moorage::native
