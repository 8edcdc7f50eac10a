#pragma once

#include <deque>
#include <vector>

#include "memory/pool/part.hpp"

namespace moorage::pool {

/// Passes lanes from stream to stream, live blocks and all, so that thousands of streams with a few
/// small blocks each share a few pages. A lane can pass once the reuse rule would let all its free
/// memory leave. Every call needs the pool's mutex and a Device::Scope.
class Adopter : Part {
 public:
  explicit Adopter(const Part& part) : Part{part} {}

  /// If `key` is that of a stream with no lane, and there are enough lanes already, tries to give
  /// it one of those. It does not wait.
  void welcome(const LaneKey& key, gpu::Stream stream, bool is_capturing);

  /// Whether `key` is that of a stream with no pages, and another's lane has room for `size` bytes.
  [[nodiscard]] bool sees_room(const LaneKey& key, std::uint64_t size);
  /// Under pressure: gives the stream such a lane, however much its tenant would miss it. Null if
  /// none can pass yet.
  [[nodiscard]] Lane* adopt_with_room(const LaneKey& key, gpu::Stream stream, std::uint64_t size);

 private:
  /// The lanes that `key` could have, those of ended streams first, and then the longest held.
  [[nodiscard]] std::vector<Lane*> lanes_for(const LaneKey& key) const;
  [[nodiscard]] std::vector<Lane*> lanes_with_room(const LaneKey& key, std::uint64_t size) const;
  [[nodiscard]] Lane* adopt_any(const std::vector<Lane*>& lanes, const LaneKey& key,
                                gpu::Stream stream);
  /// Has the GPU prove, if it can at once, that these lanes' frees are behind it.
  void hasten(const std::vector<Lane*>& lanes, bool is_capturing);

  std::deque<LaneKey> displaced_;  ///< The latest to lose their lanes, oldest first.
};

}  // namespace moorage::pool
