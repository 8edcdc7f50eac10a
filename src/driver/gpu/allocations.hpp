#pragma once

#include <cstdint>

#include "driver/gpu/virtual_memory.hpp"

// Memory that the driver gives and takes only in whole allocations. Every call needs a
// Device::Scope, and throws `CudaError`. Sizes are in bytes.
namespace moorage::gpu {

/// Both give zero if there is no room.
[[nodiscard]] std::uint64_t allocate_plain(std::uint64_t bytes);
[[nodiscard]] std::uint64_t allocate_managed(std::uint64_t bytes);
/// The driver waits for the current context's work first.
void free_allocation(std::uint64_t address);

/// Waits for the current context's work in the one way that ruins no capture: the driver's own
/// free. False if the GPU is too full for that.
[[nodiscard]] bool wait_as_a_free_does();

/// Lets `peer` use the plain allocations of `owner`, for as long as the result is kept.
[[nodiscard]] Device open_peer_access(const Device& owner, int peer);

using LegacyHandle = CUipcMemHandle;
[[nodiscard]] LegacyHandle export_allocation(std::uint64_t address);
[[nodiscard]] std::uint64_t import_allocation(const LegacyHandle& handle);
void close_allocation(std::uint64_t address);

/// Tells the driver where managed or system pages belong. The GPU reads those on the host where
/// they are, instead of faulting them over.
void advise(const Device& device, std::uint64_t start, std::uint64_t bytes, Location side);

/// Brings managed pages to the GPU, on a stream of its own.
class Prefetcher {
 public:
  explicit Prefetcher(const Device& device);
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  ~Prefetcher();

  void fetch(std::uint64_t start, std::uint64_t bytes);
  void wait() const;

 private:
  /// It goes with the context when that is reset.
  [[nodiscard]] bool has_stream() const {
    return stream_ != nullptr && resets_ == Context::resets_of(ordinal_);
  }

  int ordinal_;
  CUstream stream_ = nullptr;
  std::uint64_t resets_ = 0;
};

}  // namespace moorage::gpu
