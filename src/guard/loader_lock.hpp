#pragma once

// `dlopen` holds the loader's lock while it runs a library's constructors, and one of those may be
// waiting for a thread that calls CUDA. Alone, that thread would not need the lock.

namespace moorage::guard {

/// This thread is about to run a file's constructors.
void note_constructors() noexcept;

/// Whether this thread may take the loader's lock, as `dlopen` and `dlsym` do. It waits up to two
/// seconds for another thread's constructors, and after that not at all until they have finished.
[[nodiscard]] bool may_ask_loader() noexcept;

}  // namespace moorage::guard
