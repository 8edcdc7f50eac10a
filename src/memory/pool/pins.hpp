#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <set>

#include "memory/pool/stranded.hpp"

namespace moorage::pool {

/// What the driver would call one allocation: a live block, or a run of an open arena's pages.
///
/// A graph uses its arena's memory even while that is free, and programs share such addresses after
/// the capture. So an arena's blocks have no bounds of their own, as in PyTorch's segments.
struct Region {
  Pool* pool = nullptr;
  Extent extent;                   ///< A block's ends with the bytes that were asked for.
  std::optional<RangeView> block;  ///< Nothing for a run.
};

/// Names one life of a pinned region. No other in the process has it, before or after.
using PinId = std::uint64_t;

/// Which pages another process gets with a region.
enum class Cut : std::uint8_t {
  closely,  ///< The multiples of kSmallestPage around it, as with the driver's own handles.
  evenly,   ///< The pages around it, all of one size.
};

/// A range that another device holds. Alone, a library's freed block stays in its cache, in the
/// same pages, so these stay behind their addresses even while they are free.
struct Registration {
  Extent range;
  ExtentSet memory;          ///< The pages and parts that were behind it.
  std::uint32_t owners = 0;  ///< The bits of the clients in whose caches it would be.
};
inline constexpr std::uint32_t kAnyOwner = UINT32_MAX;
/// Above all addresses, if its end can be seen. The others go by their start, and so do not pile
/// up.
using RegistrationId = std::uint64_t;

/// What a pool has pinned. It needs the pool's mutex.
struct Pins {
  struct OfArena {
    std::shared_ptr<Arena> arena;
    /// Of the runs that have been reported.
    std::set<std::uint64_t> starts;
    std::map<std::pair<std::uint64_t, std::uint64_t>, PinId> runs;  ///< By start and end.
  };

  /// A freed block, or a run of a closed arena, that another process still has open.
  struct Lingering {
    Extent extent;
    Range* retired = nullptr;  ///< Null for a run.
    std::shared_ptr<Arena> arena;
  };

  std::map<PinId, Lingering> lingering;
  std::atomic<std::uint64_t> lingering_bytes{0};  ///< Of the blocks. For any thread.
  std::multimap<PinId, SetAside> seals;           ///< Free memory that a block's importers reach.
  std::map<std::uint64_t, PinId> blocks;          ///< By address.
  std::map<ArenaId, OfArena> arenas;
  std::map<RegistrationId, Registration> registrations;
};

}  // namespace moorage::pool
