#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "pool/device.hpp"
#include "pool/extent_set.hpp"
#include "pool/settings.hpp"

namespace moorage::pool {

/// Written under the pool's mutex; read by statistics without it.
struct StoreCounters {
  std::atomic<std::uint64_t> held{0};  ///< Device bytes.
  std::atomic<std::uint64_t> peak_held{0};
  std::atomic<std::uint64_t> host{0};  ///< Bytes.
  std::atomic<std::uint64_t> page_bytes{0};
  std::atomic<std::uint64_t> takes{0};
  std::atomic<std::uint64_t> returns{0};
  std::atomic<std::uint64_t> remapped{0};  ///< Bytes.

  void add_held(std::uint64_t bytes) { peak_held = std::max(peak_held.load(), held += bytes); }
};

/// What another process needs to reach a block.
struct BlockPages {
  Extent extent;  ///< The pages or the driver allocation around the block.
  std::vector<CUmemGenericAllocationHandle> handles;  ///< One per page; none for an allocation.
};

/// How far a store may go to make room.
enum class Reach : std::uint8_t {
  idle,    ///< Idle device pages, where they are.
  device,  ///< Also new device pages, and moving idle ones.
  host,    ///< Also host pages.
};

/// Where pages come from, and the keeper of those that no lane owns. No queued work uses an idle
/// page. Every call needs the pool's mutex and a Device::Scope. A call that throws loses nothing.
class PageStore {
 public:
  /// The store that `settings.memory` asks for.
  [[nodiscard]] static std::unique_ptr<PageStore> open(const Device& device,
                                                       const PoolSettings& settings,
                                                       StoreCounters& counters);
  virtual ~PageStore() = default;

  /// Pages that make `size` bytes in a row, alone or with the caller's free `edges`. The caller
  /// owns them until it gives them back.
  [[nodiscard]] virtual std::optional<std::vector<Extent>> take(const std::vector<Extent>& edges,
                                                                std::uint64_t size,
                                                                Reach reach) = 0;
  virtual void give_back(Extent pages) = 0;
  /// Returns idle pages to the driver, until at most `keep_bytes` of device memory are held, but
  /// never so that fewer than `least_bytes` are.
  virtual void release(std::uint64_t keep_bytes, std::uint64_t least_bytes) = 0;

  /// What `take` could still get from the driver with Reach::device.
  [[nodiscard]] virtual std::uint64_t room() const = 0;
  /// The largest block that `take` could make if `freed` more bytes of pages were idle, at least.
  [[nodiscard]] virtual std::uint64_t available(std::uint64_t freed) const = 0;
  /// Whether idle pages serve a request wherever they lie.
  [[nodiscard]] virtual bool remaps() const { return false; }
  /// Whether Reach::host gets more than Reach::device.
  [[nodiscard]] virtual bool spills() const { return false; }
  /// Whether a driver allocation starts at `address`; no block may run across it.
  [[nodiscard]] virtual bool is_seam(std::uint64_t /*address*/) const { return false; }
  [[nodiscard]] virtual std::vector<Extent> idle() const = 0;

  virtual void allow_peer(int ordinal) = 0;
  [[nodiscard]] virtual BlockPages pages_of(Extent block) const = 0;
};

/// Tells the user that data has begun to live in host memory.
void announce_overflow(const Device& device, std::uint64_t held_bytes, std::uint64_t host_limit);

}  // namespace moorage::pool
