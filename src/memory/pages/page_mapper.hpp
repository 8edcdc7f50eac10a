#pragma once

#include <optional>
#include <set>
#include <span>
#include <unordered_map>
#include <vector>

#include "memory/fit/range_heap.hpp"
#include "memory/pages/budget.hpp"
#include "memory/pages/page_table.hpp"

namespace moorage::pool {

/// Takes pages from the driver within the budget, and puts them behind addresses. A spare is a page
/// that is behind none. Every call needs the pool's mutex and a Device::Scope.
class PageMapper {
 public:
  PageMapper(const gpu::Device& device, Budget& budget, PageTable& table);
  PageMapper(const PageMapper&) = delete;
  PageMapper& operator=(const PageMapper&) = delete;
  ~PageMapper();

  /// Takes pages from the driver until the spares come to `bytes`, or there is no room.
  void add_spares(Tier tier, std::uint64_t bytes);
  /// Backs a hole with spares. False if the driver is too full to map them.
  [[nodiscard]] bool map(Extent hole, Tier tier);
  /// Empties the hole of a `map` that failed or threw. This can fail too, so call it before any
  /// other change.
  void undo_failure();
  /// Makes spares of the whole pages within `pages`, which no queued work may use.
  void unmap(Extent pages);
  void release_spares();
  /// Down to `keep_bytes` of them.
  void release_spares(Tier tier, std::uint64_t keep_bytes = 0);
  void allow_peer(int ordinal);

  // ---- For moving live pages

  /// A spare, from the driver if need be. It is the caller's until it is a spare again or in the
  /// table.
  [[nodiscard]] std::optional<gpu::PageHandle> take_spare(Tier tier);
  /// `copy_of` is the address whose data a host page still has, or zero.
  void put_spare(Tier tier, gpu::PageHandle page, std::uint64_t copy_of = 0) {
    spares_[tier].push_back({page, copy_of});
  }
  /// As `take_spare`, for the host page that has that address's data.
  [[nodiscard]] std::optional<gpu::PageHandle> take_copy_of(std::uint64_t address);
  /// The data at any address may have changed.
  void forget_copies();
  /// An address that only copies use, which the page keeps for as long as the pool has it. Nothing
  /// if the driver is too full to map it.
  [[nodiscard]] std::optional<std::uint64_t> second_address(gpu::PageHandle page);
  /// Between these two a copy may read the page's second address, so it stays with the pool.
  void begin_copy(gpu::PageHandle page) { being_copied_.insert(page); }
  void end_copy(gpu::PageHandle page) { being_copied_.erase(page); }
  /// The ordinals of the GPUs that may use the pages.
  [[nodiscard]] std::span<const int> users() const { return users_; }

  // ---- For split pages

  /// A new part, which is the caller's until it is discarded or in the table. The caller minds the
  /// budget's limit, and calls `count_part` once the memory that the part replaces has gone.
  [[nodiscard]] std::optional<gpu::PageHandle> create_part(Tier tier);
  void count_part(Tier tier) { budget_.add(tier, kSmallestPage); }
  /// Returns a counted page or part, which is behind no address, to the driver. If the driver
  /// fails, that is tried again with the spares.
  void discard(Tier tier, const Backing& memory);
  /// Returns a part that no queued work uses to the driver.
  void remove_part(const Backing& part);

  /// The bytes of spares, and what the budget still allows.
  [[nodiscard]] std::uint64_t room(Tier tier) const {
    return spare_bytes(tier) + budget_.room(tier, table_.page_bytes());
  }
  [[nodiscard]] std::uint64_t spare_bytes(Tier tier) const {
    return spares_[tier].size() * table_.page_bytes();
  }

 private:
  struct Spare {
    gpu::PageHandle handle = 0;
    std::uint64_t copy_of = 0;
  };
  struct SecondAddress {
    std::uint64_t address = 0;
    bool is_mapped = false;
    bool is_usable = false;
  };

  [[nodiscard]] std::optional<gpu::PageHandle> create(Tier tier, std::uint64_t bytes);
  [[nodiscard]] bool add_spare(Tier tier);
  void release(Tier tier, gpu::PageHandle handle, std::uint64_t bytes);
  void release_discarded(Tier tier);
  void drop_second_address(gpu::PageHandle page);

  const gpu::Device& device_;
  Budget& budget_;
  PageTable& table_;
  std::vector<int> users_;
  std::unordered_map<gpu::PageHandle, SecondAddress> second_addresses_;
  std::set<gpu::PageHandle> being_copied_;
  PerTier<std::vector<Spare>> spares_;
  PerTier<std::vector<Backing>> discarded_;
  Extent unfinished_;
};

}  // namespace moorage::pool
