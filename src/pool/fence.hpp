#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "pool/lane.hpp"

// Proving that a lane's stream has finished with freed ranges. An event for each free would cost
// several times what the free itself does, so where the stream is known to exist, one is recorded
// only when someone else wants the memory.
namespace moorage::pool {

/// Marks the present end of `stream`, the lane's own, and starts a new epoch. Needs the lane's lock
/// and a current context. If that fails, the epoch just stays open.
void record_fence(Lane& lane, CUstream stream);

/// Tries to raise `lane.idle_epoch` to `epoch`. `stream` is the lane's, if it is known to exist.
/// It blocks only if `waits` is given, and counts there each time that it does.
/// Needs the pool's mutex and a Device::Scope, and the lane unlocked.
void catch_up(Lane& lane, std::uint64_t epoch, std::optional<CUstream> stream,
              std::atomic<std::uint64_t>* waits);

/// Whether the work before `event` has finished; `waits` is as above.
[[nodiscard]] bool has_finished(CUevent event, std::atomic<std::uint64_t>* waits);

}  // namespace moorage::pool
