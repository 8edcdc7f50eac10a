#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>

#include "driver/gpu/virtual_memory.hpp"
#include "memory/pages/settings.hpp"

namespace moorage::pool {

using gpu::Tier;

/// A value for each tier.
template <typename T>
struct PerTier {
  T& operator[](Tier tier) { return values[static_cast<std::size_t>(tier)]; }
  const T& operator[](Tier tier) const { return values[static_cast<std::size_t>(tier)]; }
  std::array<T, 2> values{};
};

/// How much memory a pool may take from the driver, and how much it has. Sizes are in bytes.
/// It changes under the pool's mutex; limits and sums may be read without it.
class Budget {
 public:
  void set_device_limit(std::uint64_t bytes) { limits_[Tier::device] = bytes; }
  /// Works out what the settings leave to the machine. `device` must outlive the budget's use.
  void open(const gpu::Device& device, const Settings& settings);

  /// From now on new blocks may have host pages.
  void allow_overflow() { limits_[Tier::host] = host_allowance_; }

  /// The host's is zero if no new block may have that tier. Live pages can still be moved there.
  [[nodiscard]] std::uint64_t limit(Tier tier) const { return limits_[tier]; }
  [[nodiscard]] std::uint64_t headroom() const { return headroom_; }
  /// What that will be on a GPU of `total_bytes`.
  [[nodiscard]] static std::uint64_t headroom_for(const Settings& settings,
                                                  std::uint64_t total_bytes);
  /// The most device memory that the pool could ever have.
  [[nodiscard]] std::uint64_t capacity() const;
  [[nodiscard]] std::uint64_t taken(Tier tier) const { return taken_[tier]; }
  [[nodiscard]] std::uint64_t peak_on_device() const { return peak_; }

  /// What may still be taken, in whole units. For the device it asks the driver, in a Scope.
  [[nodiscard]] std::uint64_t room(Tier tier, std::uint64_t unit) const;
  /// The same for the device, if it has `free_bytes` free.
  [[nodiscard]] std::uint64_t room_in(std::uint64_t free_bytes, std::uint64_t unit) const;

  void add(Tier tier, std::uint64_t bytes);
  void subtract(Tier tier, std::uint64_t bytes) { taken_[tier] -= bytes; }
  void reset_peak() { peak_ = taken(Tier::device); }

  /// An account of host pages that other processes draw on too. `claim` is false if it is spent.
  struct HostLedger {
    std::function<bool(std::uint64_t)> claim;
    std::function<void(std::uint64_t)> release;
  } host_ledger;
  /// While it is set, the GPU's free memory is another process's, and there is no room on it.
  std::atomic<bool> stands_back{false};

 private:
  std::uint64_t host_allowance_ = 0;
  const gpu::Device* device_ = nullptr;
  std::uint64_t headroom_ = 0;
  PerTier<std::atomic<std::uint64_t>> limits_;
  PerTier<std::atomic<std::uint64_t>> taken_;
  std::atomic<std::uint64_t> peak_{0};
};

}  // namespace moorage::pool
