#pragma once

#include <array>
#include <cstdint>

namespace moorage::pool {

struct Lane;
struct Range;

/// The last few frees of a lane with very many blocks.
///
/// There, a free would wait for host memory about eight times in a row: for its bucket, its range,
/// its neighbours and theirs. Here each free moves one stage on for every later one, and each stage
/// prefetches for the next. The price is that freeing a wrong address is not reported.
/// Every call needs the lane's lock. Whoever looks at a lane's blocks or figures drains it first.
class Backlog {
 public:
  /// Below this many live blocks, a lane's tables stay in the CPU's cache.
  static constexpr std::size_t kCrowded = 16384;

  void push(Lane& lane, std::uint64_t address);
  void drain(Lane& lane) {
    if (!empty_) finish(lane);
  }

 private:
  static constexpr unsigned kDepth = 8;

  void finish(Lane& lane);

  bool empty_ = true;
  unsigned next_ = 0;
  std::array<std::uint64_t, kDepth> addresses_{};  ///< Still indexed and counted; zero if none.
  std::array<Range*, kDepth> ranges_{};            ///< Neither, but not yet back in the heap.
};

}  // namespace moorage::pool
