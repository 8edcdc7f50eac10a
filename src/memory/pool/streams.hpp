#pragma once

#include "memory/pool/part.hpp"

namespace moorage::pool {

/// What a pool knows of streams: who holds them, their ends, and the frees that are ordered on
/// them. A call takes the pool's mutex itself, if it needs it.
class Streams : Part {
 public:
  explicit Streams(const Part& part) : Part{part} {}

  /// For a stream that the program has created.
  void hold(const Client& client, gpu::Stream stream, bool holds);
  /// The guard's reports. Streams end with their contexts, and it does not say which.
  void note_closing(gpu::Stream stream);
  void note_any_may_have_ended();

  /// Nothing if the stream may be being captured, unless the client holds it: then the client has
  /// promised to name an arena for what the graph needs.
  [[nodiscard]] std::optional<LaneKind> kind_for(const Client& client, gpu::Stream stream) const;

  /// Gives a block that was freed on `stream` back to its lane, at once or through the waiting
  /// room.
  void release(Lane& lane, Lane::Retired block, gpu::Stream stream, Users users);
  /// Whether `mark_frees` must follow a stream-ordered free of `size` bytes on the common path.
  [[nodiscard]] static bool needs_mark(const Lane& lane, std::uint64_t size) {
    constexpr std::uint64_t kLarge = 128_MiB;
    return size >= kLarge || lane.is_ripe();
  }
  /// Marks the caller's stream, so that what it has freed in `lane` waits for no later work.
  void mark_frees(Lane& lane, gpu::Stream stream) noexcept;
};

}  // namespace moorage::pool
