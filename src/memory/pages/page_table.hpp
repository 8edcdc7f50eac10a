#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <ranges>

#include "driver/gpu/virtual_memory.hpp"
#include "memory/fit/extent_set.hpp"

namespace moorage::pool {

struct Page {
  gpu::Tier tier = gpu::Tier::device;
  gpu::PageHandle handle = 0;  ///< Zero in a chunk, which the driver knows only as a whole.
  std::uint32_t pins = 0;      ///< Blocks in it that another process can reach.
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

  /// Pairs of an address and its page, for those that start within `extent`.
  [[nodiscard]] auto within(Extent extent) const {
    return std::ranges::subrange{pages_.lower_bound(extent.start), pages_.lower_bound(extent.end)};
  }
  [[nodiscard]] auto all() const { return within({0, UINT64_MAX}); }
  [[nodiscard]] const Page& at(std::uint64_t address) const { return pages_.at(address); }
  /// Null if there is none.
  [[nodiscard]] const Page* find(std::uint64_t address) const;

  // These three are for any thread. Without the pool's mutex, the answer may be out of date.
  /// The runs of host pages within `extent`.
  [[nodiscard]] std::vector<Extent> on_host(Extent extent) const;
  [[nodiscard]] std::uint64_t host_bytes() const;
  /// The addresses of a tier's pages that are not pinned, in order.
  [[nodiscard]] std::vector<std::uint64_t> unpinned(gpu::Tier tier) const;

  [[nodiscard]] std::uint64_t device_bytes_in(Extent pages) const {
    return pages.size() - total_size(on_host(pages));
  }

  /// A pinned page must stay where it is.
  void pin(Extent block);
  void unpin(Extent block);
  /// Throws `std::logic_error` otherwise: to move it would corrupt another process's data.
  void require_unpinned(Extent pages) const;

 private:
  std::uint64_t page_bytes_;
  mutable std::mutex changing_;  ///< Also held for every change. Nothing is locked under it.
  std::map<std::uint64_t, Page> pages_;
  ExtentSet host_;
};

}  // namespace moorage::pool
