#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "base/mutex.hpp"
#include "driver/link/guard_link.hpp"

namespace moorage::guard {

/// Who holds the device memory outside the pool. Thread-safe.
///
/// It is told of a free after the driver has done it, when another thread may already have been
/// given the same address or handle. So a key may occur twice, and the older entry goes first.
class Ledger {
 public:
  struct Taken {
    int device = 0;
    std::string library;
    std::uint64_t bytes = 0;
  };

  /// Memory at an address. It goes when it is freed, or with its context.
  void allocated(std::uint64_t address, const void* context, const Taken& taken);
  void freed(std::uint64_t address);
  void context_closed(const void* context);

  /// Memory behind a handle. It goes when every handle to it is released and every mapping gone.
  void created(std::uint64_t handle, const Taken& taken);
  void retained(std::uint64_t handle, std::uint64_t address);
  void released(std::uint64_t handle);
  void mapped(std::uint64_t address, std::uint64_t handle);
  void unmapped(std::uint64_t address, std::uint64_t bytes);

  /// As `GuardLink::outside_use`.
  [[nodiscard]] std::size_t largest_users(int device, std::span<OutsideUse> entries) const;

 private:
  /// Counts in its library's total while it lives.
  struct Charge {
    Charge(std::uint64_t& sum, std::uint64_t amount) : total{sum}, bytes{amount} { total += bytes; }
    Charge(const Charge&) = delete;
    Charge& operator=(const Charge&) = delete;
    ~Charge() { total -= bytes; }

    std::uint64_t& total;
    std::uint64_t bytes;
    const void* context = nullptr;
  };
  using Charges = std::multimap<std::uint64_t, std::shared_ptr<Charge>>;

  [[nodiscard]] std::shared_ptr<Charge> charge(const Taken& taken);
  static void erase_oldest(Charges& charges, std::uint64_t key);

  mutable Mutex<Rank::leaf> mutex_;
  std::map<std::pair<int, std::string>, std::uint64_t> totals_;  ///< By device and library.
  Charges allocations_;
  Charges handles_;
  Charges mappings_;
};

}  // namespace moorage::guard
