#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace moorage::pool {

/// Accounts 1 to 31 are clients; account 0 is their sum.
inline constexpr unsigned kAccounts = 32;
inline constexpr unsigned kAllClients = 0;

/// One lane's part of the pool's figures. Only the holder of the lane's lock adds and subtracts.
class Usage {
 public:
  /// True if this may be a new peak, in which case the caller must call `Meter::settle`.
  [[nodiscard]] bool add(unsigned client, std::uint64_t bytes) {
    bump(accounts_[client].allocations, 1);
    const bool client_over = accounts_[client].add(bytes);
    const bool total_over = accounts_[kAllClients].add(bytes);
    return client_over || total_over;
  }

  void subtract(unsigned client, std::uint64_t bytes) {
    bump(accounts_[client].live, -bytes);
    bump(accounts_[kAllClients].live, -bytes);
  }

  /// A bit for the account of each client that has ever had a block here. For any thread.
  [[nodiscard]] std::uint32_t clients_so_far() const {
    std::uint32_t clients = 0;
    for (unsigned client = 1; client < kAccounts; ++client) {
      if (accounts_[client].allocations.load(std::memory_order_relaxed) > 0)
        clients |= 1U << client;
    }
    return clients;
  }

 private:
  friend class Meter;
  using Counter = std::atomic<std::uint64_t>;

  /// Not a read-modify-write: there is one writer, and others only read.
  static std::uint64_t bump(Counter& counter, std::uint64_t amount) {
    const std::uint64_t value = counter.load(std::memory_order_relaxed) + amount;
    counter.store(value, std::memory_order_relaxed);
    return value;
  }

  struct Account {
    Counter live{0};
    Counter ceiling{0};
    Counter allocations{0};

    bool add(std::uint64_t bytes) {
      return bump(live, bytes) > ceiling.load(std::memory_order_relaxed);
    }
  };

  std::array<Account, kAccounts> accounts_;
};

}  // namespace moorage::pool
