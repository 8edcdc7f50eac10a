#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "memory/pool/pool.hpp"

namespace moorage::paging {

/// Addresses that are to seem to have pages on one side. They need not be a pool's.
struct Disguise {
  pool::Extent extent;
  gpu::Tier side = gpu::Tier::device;
};

/// For a call in which the driver only asks what kind of page lies behind an address. While this
/// lives, one small page of the wanted kind stands in for each page of the other kind, so no data
/// is copied. It needs a standstill.
class DisguisedPages {
 public:
  /// Whether any of the pool's pages is on another side. For any thread.
  [[nodiscard]] static bool are_needed(const pool::PageTable& table,
                                       std::span<const Disguise> disguises);

  DisguisedPages(pool::Pool& pool, pool::Pool::Pages& pages) : pool_{pool}, pages_{pages} {}
  DisguisedPages(const DisguisedPages&) = delete;
  DisguisedPages& operator=(const DisguisedPages&) = delete;
  ~DisguisedPages();

  /// False if the driver refuses.
  [[nodiscard]] bool put_on(std::span<const Disguise> disguises);

 private:
  [[nodiscard]] bool stand_in(std::uint64_t address, gpu::Tier side);

  pool::Pool& pool_;
  pool::Pool::Pages& pages_;
  pool::PerTier<std::optional<gpu::PageHandle>> stand_ins_;
  std::map<std::uint64_t, pool::Backing> hidden_;  ///< By address.
  std::vector<std::uint64_t> covered_;             ///< Where a stand-in is mapped.
};

}  // namespace moorage::paging
