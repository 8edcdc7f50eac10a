#pragma once

// The guard exports the driver's names, so the loader binds every reference to such a name to the
// guard. That is wrong for a function or variable of the program's own, and for a weak reference
// that asks whether there is a driver. And the loader binds a name that is newer than the table
// straight to the driver. This mends all of them, after the loader has relocated a file and before
// the file's constructors run.

namespace moorage::guard {

/// For files that were linked without the C library's start files, which nothing announces.
void rebind_unannounced_files() noexcept;

}  // namespace moorage::guard
