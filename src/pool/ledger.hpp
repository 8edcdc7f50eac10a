#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

namespace moorage::pool {

/// Accounts 1 to 31 are clients; account 0 is their sum.
inline constexpr unsigned kAccounts = 32;
inline constexpr unsigned kAllClients = 0;

/// One lane's part of the ledger. Only the holder of the lane's lock adds and subtracts.
class Usage {
 public:
  /// True if this may be a new peak, in which case the caller must call `Ledger::settle`.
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

 private:
  friend class Ledger;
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

/// Live and peak bytes per client, with no counter shared between lanes.
///
/// The ceilings of an account add up to its peak, so a lane below its own ceiling cannot have made
/// a new one. Peaks are exact unless threads pass their ceilings at the same moment; each may then
/// go unnoticed by kRaceAllowance.
class Ledger {
 public:
  static constexpr std::uint64_t kRaceAllowance = std::uint64_t{8} << 20;

  struct Figures {
    std::uint64_t live = 0;
    std::uint64_t peak = 0;
    std::uint64_t allocations = 0;
  };

  /// `usage` must outlive every later call.
  void enrol(Usage& usage);
  /// Call with no lane locked.
  void settle(Usage& usage, unsigned client);
  [[nodiscard]] Figures figures(unsigned account);
  void reset_peaks();
  /// Moves the peaks to `storage`, which must outlive every later call.
  void keep_peaks_in(std::span<std::uint64_t, kAccounts> storage);

 private:
  void share_out(const Usage* asker, unsigned account);

  std::mutex mutex_;  ///< Nothing else is locked under it.
  std::vector<Usage*> usages_;
  std::array<std::uint64_t, kAccounts> own_peaks_{};
  std::span<std::uint64_t, kAccounts> peaks_{own_peaks_};
};

}  // namespace moorage::pool
