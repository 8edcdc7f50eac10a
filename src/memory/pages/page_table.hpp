#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <ranges>
#include <vector>

#include "driver/gpu/virtual_memory.hpp"
#include "memory/fit/extent_set.hpp"

namespace moorage::pool {

/// Memory that the driver maps, exports and takes back only as a whole, and where it lies.
struct Backing {
  Extent extent;
  gpu::PageHandle handle = 0;
};

/// A page is whole, or else *split* into parts of kSmallestPage bytes that have a handle each. A
/// part goes back to the driver when it is idle, and its address stays empty while the page lasts.
struct Page {
  gpu::Tier tier = gpu::Tier::device;
  gpu::PageHandle handle = 0;  ///< Zero if it is split, or in a chunk.
  std::uint32_t pins = 0;      ///< Its blocks and ranges that others can reach.
  bool is_split = false;
};

/// What lies behind each of a pool's addresses. Every call needs the pool's mutex, except where it
/// says otherwise.
class PageTable {
 public:
  explicit PageTable(std::uint64_t page_bytes) : page_bytes_{page_bytes} {}

  [[nodiscard]] std::uint64_t page_bytes() const { return page_bytes_; }
  /// The whole pages that `extent` touches.
  [[nodiscard]] Extent pages_around(Extent extent) const;

  void insert(std::uint64_t address, Page page);
  void erase(std::uint64_t address);
  /// Puts another page, which is not pinned either, in the place of one.
  void replace(std::uint64_t address, Page page);
  /// The same for a split page with these parts, of which there is at least one.
  void replace(std::uint64_t address, gpu::Tier tier, const std::vector<Backing>& parts);
  /// The page goes with its last part.
  void erase_part(std::uint64_t address);

  /// Pairs of an address and its page, for those that start within `extent`.
  [[nodiscard]] auto within(Extent extent) const {
    return std::ranges::subrange{pages_.lower_bound(extent.start), pages_.lower_bound(extent.end)};
  }
  [[nodiscard]] auto all() const { return within({0, UINT64_MAX}); }
  [[nodiscard]] const Page& at(std::uint64_t address) const { return pages_.at(address); }
  /// Null if there is none.
  [[nodiscard]] const Page* find(std::uint64_t address) const;

  /// The whole pages and the parts that `extent` touches, in order.
  [[nodiscard]] std::vector<Backing> backing_of(Extent extent) const;
  /// The addresses of the parts of all split pages.
  [[nodiscard]] const ExtentSet& parts() const { return part_addresses_; }
  /// The memory that a page has: less than `page_bytes` if parts of it have gone.
  [[nodiscard]] std::uint64_t bytes_of(std::uint64_t address) const;

  // These five are for any thread. Without the pool's mutex, the answer may be out of date.
  /// The runs of host pages within `extent`.
  [[nodiscard]] std::vector<Extent> on_host(Extent extent) const;
  [[nodiscard]] std::uint64_t host_bytes() const;
  /// Whether there is memory behind the address.
  [[nodiscard]] bool holds(std::uint64_t address) const;
  [[nodiscard]] bool is_split(std::uint64_t address) const;
  /// The addresses of a tier's pages that are not pinned, in order.
  [[nodiscard]] std::vector<std::uint64_t> unpinned(gpu::Tier tier) const;

  [[nodiscard]] std::uint64_t device_bytes_in(Extent pages) const {
    return pages.size() - total_size(on_host(pages));
  }

  /// A pinned page must stay where it is.
  void pin(Extent block);
  void unpin(Extent block);
  /// Pins whole pages or parts that may be idle, or become so.
  void register_memory(Extent memory);
  void deregister_memory(Extent memory);
  /// The registered pages and parts that start within `extent`, in order.
  [[nodiscard]] auto registered(Extent extent) const {
    return std::ranges::subrange{registrations_.lower_bound(extent.start),
                                 registrations_.lower_bound(extent.end)} |
           std::views::keys;
  }
  /// Throws `std::logic_error` otherwise: to move it would corrupt another process's data.
  void require_unpinned(Extent pages) const;

 private:
  std::uint64_t page_bytes_;
  mutable std::mutex changing_;  ///< Also held for every change. Nothing is locked under it.
  std::map<std::uint64_t, Page> pages_;
  std::map<std::uint64_t, gpu::PageHandle> parts_;
  ExtentSet part_addresses_;
  ExtentSet host_;
  std::map<std::uint64_t, std::uint32_t> registrations_;  ///< Counts, by page or part.
};

}  // namespace moorage::pool
