#pragma once

namespace moorage {

/// Signals every process below the caller, and no other, even if PIDs are being reused.
/// Returns false, having signalled none, if /proc does not show the caller's PID namespace.
bool signal_descendants(int signal);

}  // namespace moorage
