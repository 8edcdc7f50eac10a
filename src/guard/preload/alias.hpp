#pragma once

// LD_PRELOAD cannot hold a path with a space, so a guard that is installed under one is preloaded
// through a link in the state directory. A cleaner of /tmp may remove the link while the job runs.

namespace moorage::guard {

/// Notes the link that this library was loaded through, if there is one. Call it once, at load.
void remember_alias() noexcept;
/// Makes that link again if it has gone. Safe between vfork and exec. It keeps `errno`.
void restore_alias() noexcept;

}  // namespace moorage::guard
