#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "moorage/moorage.h"

namespace moorage::pool {

/// What a pool was asked to be. Sizes are in bytes.
struct PoolSettings {
  int device = 0;
  moorage_memory memory = MOORAGE_MEMORY_DEVICE;
  std::uint64_t size = 0;
  std::uint64_t limit = UINT64_MAX;
  std::optional<std::uint64_t> headroom;
  std::optional<std::uint64_t> host_limit;
  /// If set, `size` is taken only on this GPU: a worker does not fill its peers.
  std::string own_uuid;
  /// Where to write an allocation log, if anywhere.
  std::string log_path;

  /// Whether they came from the environment, and so follow it until the pool starts.
  bool follow_environment = false;

  /// Both throw `RequestError`.
  [[nodiscard]] static PoolSettings from_environment(int device);
  [[nodiscard]] static PoolSettings from_options(const moorage_pool_options& options);

  /// Modes that go past the device would otherwise fill it, and kernels need some of it to start.
  [[nodiscard]] std::uint64_t headroom_on(std::uint64_t device_bytes) const;
  [[nodiscard]] std::uint64_t host_limit_here() const;
};

}  // namespace moorage::pool
