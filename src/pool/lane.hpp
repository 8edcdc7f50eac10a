#pragma once

#include <cuda.h>

#include <atomic>
#include <compare>
#include <cstdint>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "pool/backlog.hpp"
#include "pool/block_index.hpp"
#include "pool/ledger.hpp"
#include "pool/range_heap.hpp"
#include "pool/spin_lock.hpp"

namespace moorage::pool {

class Pool;

/// The driver numbers streams from small values, so these two are free.
inline constexpr std::uint64_t kLegacyStreamId = UINT64_MAX;
inline constexpr std::uint64_t kAnyStreamId = UINT64_MAX - 1;

/// Marks the arena of a graph that was captured without one; the rest is the capture's id.
inline constexpr std::uint64_t kCaptureArena = std::uint64_t{1} << 63;

struct LaneKey {
  std::uint64_t stream_id = kLegacyStreamId;
  std::uint64_t arena = 0;
  /// Blocks that reach into host pages have lanes of their own, so that the common path never
  /// reuses host memory while device memory is free.
  bool spill = false;

  friend auto operator<=>(const LaneKey&, const LaneKey&) = default;
};

struct DeviceStream {
  CUstream stream = nullptr;
  int device = 0;  ///< A CUDA ordinal.

  friend bool operator==(const DeviceStream&, const DeviceStream&) = default;
};

/// Shared with the driver, which may close a graph's arena on a thread of its own.
using ArenaIsOpen = std::shared_ptr<std::atomic<bool>>;

/// The pages that serve one stream. Work on a stream runs in order, so a range freed here can be
/// handed out here at once. It can leave the lane only when its epoch is known to be over.
///
/// `lock` guards every member. Those marked (both) change only under the pool's mutex as well, so
/// either lock is enough to read them. Take the pool's mutex first, and one lane's lock at a time.
struct alignas(64) Lane {
  explicit Lane(Pool& owner) : pool{owner} {}

  [[nodiscard]] bool in_open_arena() const { return arena_is_open && arena_is_open->load(); }

  /// Free ranges up to this epoch may leave the lane. Blocks of no stream become free only once the
  /// device has finished with them.
  [[nodiscard]] std::uint64_t finished_epoch() const {
    return key.stream_id == kAnyStreamId && key.arena == 0 ? UINT64_MAX : idle_epoch;
  }

  /// Takes a block out of the index and the figures. The caller returns it to the heap.
  [[gnu::always_inline]] Range* retire(Range*& slot) {
    Range* range = index.remove(slot);
    usage.subtract(range->client, range->size);
    range->state = Range::State::waiting;
    return range;
  }

  void attach(Range& range) {
    attached_blocks += std::exchange(range.has_attachments, true) ? 0 : 1;
  }

  /// The lock, for those who look at the lane's blocks: recent frees have all taken effect.
  [[nodiscard]] std::unique_lock<SpinLock> lock_settled() {
    std::unique_lock held{lock};
    backlog.drain(*this);
    return held;
  }

  SpinLock lock;
  /// (both) A bit for each client that holds the stream. If none does, it may have been destroyed.
  std::uint32_t holders = 0;
  CUstream stream = nullptr;  ///< (both)
  std::uint64_t epoch = 1;    ///< Stamped on ranges as they are freed.
  BlockIndex index;
  Usage usage;
  RangeHeap heap;
  Backlog backlog;
  std::size_t attached_blocks = 0;  ///< While there are any, the backlog is not used.

  Pool& pool;
  Lane* older = nullptr;          ///< Constant: the lane made before this one.
  LaneKey key;                    ///< (both)
  ArenaIsOpen arena_is_open;      ///< (both)
  std::uint64_t idle_epoch = 0;   ///< (both) Work on ranges freed up to this epoch has finished.
  CUevent fence = nullptr;        ///< Completes when the work of `fence_epoch` has.
  std::uint64_t fence_epoch = 0;  ///< The fence is outstanding if this is above `idle_epoch`.
  /// (pool's mutex) Whether others took its idle pages, and whether it then ran short itself.
  bool has_lent = false;
  bool missed_what_it_lent = false;
  std::unordered_map<std::uint64_t, std::vector<DeviceStream>>
      other_streams;  ///< By block address.
};

}  // namespace moorage::pool
