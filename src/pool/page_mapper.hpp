#pragma once

#include <array>
#include <vector>

#include "pool/page_store.hpp"

namespace moorage::pool {

enum class Tier : std::uint8_t { device, host };

/// A value for each tier.
template <typename T>
struct PerTier {
  T& operator[](Tier tier) { return values[static_cast<std::size_t>(tier)]; }
  const T& operator[](Tier tier) const { return values[static_cast<std::size_t>(tier)]; }
  std::array<T, 2> values{};
};

/// One reserved address range, and the physical pages behind it, within their budgets.
class PageMapper {
 public:
  PageMapper(const Device& device, const PoolSettings& settings, StoreCounters& counters);
  PageMapper(const PageMapper&) = delete;
  PageMapper& operator=(const PageMapper&) = delete;
  ~PageMapper();

  /// Takes pages from the driver until the spares come to `bytes`, or there is no room.
  void add_spares(Tier tier, std::uint64_t bytes);
  /// Backs unmapped pages with spares, all or none. False if the driver is too full to map them.
  [[nodiscard]] bool map(Extent pages, Tier tier);
  /// Keeps the page's memory as a spare, for the next `map`. The driver does not wait for kernels
  /// here: the caller must know that none uses the page.
  void unmap(std::uint64_t page);
  void release_spares();
  void allow_peer(int ordinal);

  /// The bytes of spares, and what budget and driver still allow.
  [[nodiscard]] std::uint64_t room(Tier tier) const;
  [[nodiscard]] std::uint64_t spare_bytes(Tier tier) const {
    return spares_[tier].size() * page_bytes_;
  }
  [[nodiscard]] Extent addresses() const { return addresses_; }
  [[nodiscard]] std::uint64_t page_bytes() const { return page_bytes_; }
  [[nodiscard]] std::uint64_t host_limit() const { return host_limit_; }
  [[nodiscard]] Tier tier_of(std::uint64_t page) const { return pages_[index_of(page)].tier; }
  /// Throws if the page cannot be exported.
  [[nodiscard]] CUmemGenericAllocationHandle shareable_handle(std::uint64_t page) const;

 private:
  struct Page {
    CUmemGenericAllocationHandle handle = 0;
    Tier tier = Tier::device;
    bool mapped = false;
  };

  [[nodiscard]] std::size_t index_of(std::uint64_t page) const {
    return (page - addresses_.start) / page_bytes_;
  }
  void reserve(std::uint64_t capacity);
  [[nodiscard]] CUresult grant(Extent pages, const std::vector<CUmemAccessDesc>& access) const;

  const Device& device_;
  StoreCounters& counters_;
  std::uint64_t limit_;
  std::uint64_t headroom_;
  std::uint64_t host_limit_ = 0;
  std::uint64_t page_bytes_ = 0;
  Extent addresses_;
  PerTier<CUmemAllocationProp> properties_;
  std::vector<CUmemAccessDesc> access_;
  std::vector<Page> pages_;  ///< From the start of the range, as far as was ever mapped.
  PerTier<std::vector<CUmemGenericAllocationHandle>> spares_;
};

}  // namespace moorage::pool
