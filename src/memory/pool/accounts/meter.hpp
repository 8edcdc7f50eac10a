#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "base/mutex.hpp"
#include "memory/pool/order/usage.hpp"

namespace moorage::pool {

/// Live and peak bytes per client, with no counter shared between lanes.
///
/// The ceilings of an account add up to its peak or its mark, so a lane below its own ceiling
/// cannot have made a new one. Peaks are exact unless threads pass their ceilings at the same
/// moment; each may then go unnoticed by kRaceAllowance.
class Meter {
 public:
  static constexpr std::uint64_t kRaceAllowance = std::uint64_t{8} << 20;

  struct Figures {
    std::uint64_t live = 0;
    std::uint64_t peak = 0;
    std::uint64_t allocations = 0;
    /// How far it is below its mark: a second peak, which only `forget_freed` lowers.
    std::uint64_t freed = 0;
  };

  /// `usage` must outlive every later call.
  void enrol(Usage& usage);
  /// Call with no lane locked.
  void settle(Usage& usage, unsigned client);
  [[nodiscard]] Figures figures(unsigned account);
  void reset_peaks();
  void forget_freed(unsigned account, std::uint64_t bytes);
  /// Moves the peaks to `storage`, which must outlive every later call.
  void keep_peaks_in(std::span<std::uint64_t, kAccounts> storage);

 private:
  void share_out(const Usage* asker, unsigned account);

  Mutex<Rank::leaf> mutex_;
  std::vector<Usage*> usages_;
  std::array<std::uint64_t, kAccounts> marks_{};
  std::array<std::uint64_t, kAccounts> own_peaks_{};
  std::span<std::uint64_t, kAccounts> peaks_{own_peaks_};
};

}  // namespace moorage::pool
