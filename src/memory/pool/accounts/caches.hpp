#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "memory/pool/accounts/clients.hpp"
#include "memory/pool/accounts/meter.hpp"
#include "moorage/moorage.h"

namespace moorage::pool {

/// Says whose cache a pool's unused memory counts as, so that no two figures count the same byte.
/// It only counts: any client can still have any of that memory. Thread-safe. Sizes are in bytes.
class Caches {
 public:
  struct Supply {
    std::uint64_t unused = 0;
    std::uint64_t in_mempools = 0;  ///< What CUDA's own memory pools call reserved and not used.
    /// What the pool keeps for nobody, counting its live bytes.
    std::uint64_t stock = 0;
  };
  struct Shares {
    std::array<std::uint64_t, kAccounts> by_account{};
    std::uint64_t of_unused = 0;  ///< Their sum and the mempools' part, within the supply.
    std::uint64_t untaken = 0;    ///< The rest of their sum, which the pool has yet to take.
  };

  Caches(Clients& clients, Meter& meter) : clients_{clients}, meter_{meter} {}

  /// As `moorage_client_report_cache`.
  void report(unsigned account, moorage_cache kind, std::uint64_t least_bytes);
  /// What some clients have freed so far is no longer their cache. Each has its bit in `owners`.
  void empty(std::uint32_t owners);
  /// An account loses for good what the supply lacks of its cache.
  [[nodiscard]] Shares divide(const Supply& supply);

 private:
  Clients& clients_;
  Meter& meter_;
  std::array<std::atomic<moorage_cache>, kAccounts> kinds_{};
  std::array<std::atomic<std::uint64_t>, kAccounts> least_{};
};

}  // namespace moorage::pool
