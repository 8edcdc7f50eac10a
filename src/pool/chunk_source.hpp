#pragma once

#include "pool/page_store.hpp"

namespace moorage::pool {

/// Memory that comes and goes only in whole allocations: plain, managed or system.
class ChunkSource {
 public:
  /// Throws `RequestError` if the device cannot use that kind of memory.
  [[nodiscard]] static std::unique_ptr<ChunkSource> open(const Device& device,
                                                         const PoolSettings& settings,
                                                         StoreCounters& counters);
  virtual ~ChunkSource() = default;

  struct Chunk {
    std::uint64_t base = 0;  ///< As the driver or the system returned it.
    Extent extent;           ///< The usable pages.
    std::uint64_t device_bytes = 0;
    std::uint64_t host_bytes = 0;
  };

  /// `bytes` is whole pages, and at most `room()`. Empty if there is no memory after all.
  [[nodiscard]] virtual std::optional<Chunk> allocate(std::uint64_t bytes) = 0;
  virtual void free(const Chunk& chunk) = 0;
  [[nodiscard]] virtual std::uint64_t room() const = 0;
  /// The part of `room()` that is device memory.
  [[nodiscard]] virtual std::uint64_t device_room() const { return room(); }
  /// Whether legacy CUDA IPC accepts the chunks.
  [[nodiscard]] virtual bool is_plain() const = 0;
  virtual void allow_peer(int ordinal) = 0;
};

}  // namespace moorage::pool
