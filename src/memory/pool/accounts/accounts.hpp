#pragma once

#include <vector>

#include "memory/pages/budget.hpp"
#include "memory/pages/paging_counters.hpp"
#include "memory/pool/accounts/clients.hpp"
#include "memory/pool/accounts/meter.hpp"

namespace moorage::pool {

/// Who uses how much of a pool. Thread-safe, and it never waits for an allocation in progress.
struct Accounts {
  explicit Accounts(Pool& pool) : clients{pool} {}

  /// Without the figures that only a started pool has.
  [[nodiscard]] moorage_stats stats(const pages::Budget& budget);
  [[nodiscard]] std::vector<moorage_client_stats> client_stats();
  [[nodiscard]] std::uint64_t live_bytes() { return meter.figures(kAllClients).live; }
  /// A range of the pool on the GPU `ordinal`, as the C API shows it.
  [[nodiscard]] moorage_block block_of(const RangeView& range, int ordinal);

  Clients clients;
  Meter meter;
  pages::PagingCounters paging;
  std::atomic<std::uint64_t> failures{0};
};

}  // namespace moorage::pool
