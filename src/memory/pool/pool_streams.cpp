// What a pool knows of streams: who holds them, their ends, and their stream-ordered frees.
#include "memory/pool/accounts/misuse.hpp"
#include "memory/pool/pool.hpp"

namespace moorage::pool {
namespace {

/// A lane's free pages go to the quarantine with a mark once stream-ordered frees have made them
/// one part in this many of the capacity. In the lane, any later free beside them would tie them to
/// its own place in the stream, which may be behind a kernel that never ends.
constexpr std::uint64_t kRipeShare = 16;
/// A mark costs about a microsecond, which is nothing beside the work on a block of this size.
constexpr std::uint64_t kLargestUnmarked = 1_MiB;

}  // namespace

void Pool::hold(const Client& client, gpu::Stream stream, bool holds) {
  stream = gpu::normalised(stream);
  if (stream == nullptr) return;
  if (gpu::is_per_thread(stream) || stream == MOORAGE_STREAM_ANY ||
      stream == MOORAGE_STREAM_ORIGIN) {
    throw Misuse{WrongStream::not_created_to_hold};
  }
  if (!holds && !has_started()) return;
  Lane* guess = lanes_.guess_held(stream);
  if (holds && guess != nullptr && guess->key_if_held(stream, client.bit())) return;

  Running& running = start();
  const std::lock_guard lock{mutex_};
  LaneTable::Held held = lanes_.held(stream);
  if (held.holders == 0 && !holds) return;
  if (holds && (held.holders & ~kHeldByGuard) == 0) {
    const std::optional<LaneKind> kind = running.reclaimer.rule().kind_for(stream);
    if (!kind) throw Misuse{WrongStream::capturing_to_hold};
    held.kind = *kind;
  }
  held.holders = holds ? held.holders | client.bit() : held.holders & ~client.bit();
  lanes_.set_held(stream, held);
  // Among many, a stream gets a lane only when it allocates, and then perhaps another's.
  if (holds && !lanes_.is_crowded()) lanes_.get({held.kind}, stream, nullptr);
}

void Pool::stream_is_closing(gpu::Stream stream) {
  if (!has_started() || gpu::is_default(gpu::normalised(stream))) return;
  const std::lock_guard lock{mutex_};
  const LaneTable::Held held = lanes_.held(stream);
  if (held.holders == 0) return;
  if (Lane* lane = lanes_.find({held.kind})) running_->reclaimer.rule().mark(*lane);
  lanes_.set_held(stream, {held.kind});
}

void Pool::streams_may_have_ended() {
  if (!has_started()) return;
  const std::lock_guard lock{mutex_};
  lanes_.drop_holders(kHeldByGuard);
}

bool Pool::needs_mark(const Lane& lane, gpu::Stream stream, std::uint64_t size) const {
  // No other thread could mark the stream later: a capture is under way, or it is this thread's.
  return needs_mark(lane, size) || !gpu::CaptureGate::is_surely_open() ||
         (gpu::is_per_thread(stream) && (size > kLargestUnmarked || lanes_.is_crowded()));
}

void Pool::mark_frees(Lane& lane, gpu::Stream stream) noexcept {
  gpu::if_possible([&] {
    Reclaimer& reclaimer = running_->reclaimer;
    const std::optional<LaneKind> kind = reclaimer.rule().kind_for(stream);
    if (!kind) return;
    lane.set_stream_mark(*kind, StreamMark::at_end_of(running_->device, stream));
    if (!lane.is_ripe()) return;
    const std::lock_guard lock{mutex_};
    // With a pager, work that repeats should get the same addresses, and the host has room.
    const std::uint64_t ripe =
        settings_.has_pager ? RangeHeap::kMaxSize : budget_.capacity() / kRipeShare;
    if (lane.key().kind != *kind) return;
    if (lane.sums().free_bytes < ripe) {
      lane.ripen_at(ripe);
      return;
    }
    reclaimer.evict(lane);
    lane.ripen_at(lane.sums().free_bytes + ripe);
  });
}

}  // namespace moorage::pool
