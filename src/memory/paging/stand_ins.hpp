#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "memory/pages/space.hpp"

namespace moorage::paging {

/// Addresses that are to seem to have pages on one side. They need not be a pool's.
struct StandIn {
  pool::Extent extent;
  gpu::Location side = gpu::Location::device;
};

/// For a call in which the driver only asks what kind of page lies behind an address. While this
/// lives, one small page of the wanted kind stands in for each page of the other kind, so no data
/// is copied. It needs a standstill.
class StandInPages {
 public:
  /// Whether any of the pool's pages is on another side. For any thread.
  [[nodiscard]] static bool are_needed(pages::Space& space, std::span<const StandIn> stand_ins);

  explicit StandInPages(pages::Space& space) : space_{space} {}
  StandInPages(const StandInPages&) = delete;
  StandInPages& operator=(const StandInPages&) = delete;
  ~StandInPages();

  /// False if the driver refuses.
  [[nodiscard]] bool map(std::span<const StandIn> stand_ins);

 private:
  [[nodiscard]] bool cover(std::uint64_t address, gpu::Location side, std::span<const int> users);

  pages::Space& space_;
  pages::RangeLock::Mark in_flight_ = space_.marks().take_off(pages::kEverywhere);
  std::map<gpu::Location, gpu::PageHandle> handles_;
  std::map<std::uint64_t, pages::Backing> hidden_;  ///< By address.
  std::vector<std::uint64_t> covered_;              ///< Where a stand-in is mapped.
};

}  // namespace moorage::paging
