#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

#include "base/bytes.hpp"
#include "memory/pages/settings.hpp"
#include "memory/pages/store.hpp"

namespace moorage::pages {

/// How much memory each store may take from the driver, and how much it has. Sizes are in bytes.
/// Thread-safe once it is open.
class Budget {
 public:
  void set_device_limit(std::uint64_t bytes) { limits_[Store::device] = bytes; }
  /// Works out what the settings leave to the machine. `device` must outlive the budget's use.
  void open(const gpu::Device& device, const pool::Settings& settings);

  /// From now on new blocks may have host pages.
  void allow_overflow() { overflows_ = true; }

  /// The limit for new blocks. Where that is zero on the host, live pages can still be moved there.
  [[nodiscard]] std::uint64_t limit(Store store) const {
    return store == Store::device || overflows_ ? limits_[store].load() : 0;
  }
  /// The GPU's memory that is left to others.
  [[nodiscard]] std::uint64_t headroom() const { return headroom_; }
  /// What the headroom will be on a GPU of `total_bytes`.
  [[nodiscard]] static std::uint64_t headroom_for(const pool::Settings& settings,
                                                  std::uint64_t total_bytes);
  /// The most device memory that could ever be taken.
  [[nodiscard]] std::uint64_t capacity() const;
  [[nodiscard]] std::uint64_t taken(Store store) const { return taken_[store]; }
  [[nodiscard]] std::uint64_t taken_in_all() const {
    return taken(Store::device) + taken(Store::host);
  }
  [[nodiscard]] std::uint64_t peak_on_device() const { return peak_; }

  /// What the store's limit still allows.
  [[nodiscard]] std::uint64_t allowed(Store store) const {
    return excess(limits_[store], taken(store));
  }
  /// What may still be taken, in whole units. For the device it asks the driver, in a Scope.
  [[nodiscard]] std::uint64_t room(Store store, std::uint64_t unit) const;
  /// The room on the device, if that has `free_bytes` free.
  [[nodiscard]] std::uint64_t room_in(std::uint64_t free_bytes, std::uint64_t unit) const;

  void add(Store store, std::uint64_t bytes);
  void subtract(Store store, std::uint64_t bytes);
  void reset_peak() { peak_ = taken(Store::device); }

  /// An account of host pages that other processes draw on too. `claim` may wait for them, and is
  /// false if the account is spent.
  struct HostLedger {
    std::function<bool(std::uint64_t)> claim;
    std::function<void(std::uint64_t)> release;
  } host_ledger;
  /// Called after each change of what is taken on the device. It may take only a leaf lock.
  std::function<void()> on_device_change = [] {};
  /// While it is set, the GPU's free memory is another process's, and there is no room on it.
  std::atomic<bool> stands_back{false};

 private:
  const gpu::Device* device_ = nullptr;
  std::uint64_t headroom_ = 0;
  std::atomic<bool> overflows_{false};
  PerStore<std::atomic<std::uint64_t>> limits_;
  PerStore<std::atomic<std::uint64_t>> taken_;
  std::atomic<std::uint64_t> peak_{0};
};

}  // namespace moorage::pages
