#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "memory/pages/budget.hpp"
#include "memory/pages/page_table.hpp"

namespace moorage::pool {

/// Written under the pool's mutex; read by statistics without it.
struct StoreCounters {
  std::atomic<std::uint64_t> takes{0};
  std::atomic<std::uint64_t> returns{0};
  std::atomic<std::uint64_t> remapped{0};  ///< Bytes.
};

/// What another process needs to reach a block.
struct BlockPages {
  Extent extent;                 ///< The pages or the driver allocation around the block.
  std::vector<Backing> handles;  ///< Pages and parts of pages; none for an allocation.

  [[nodiscard]] bool are_alike() const {
    return std::ranges::all_of(handles, [this](const Backing& one) {
      return one.extent.size() == handles.front().extent.size();
    });
  }
};

/// How far a store may go to make room.
enum class Reach : std::uint8_t {
  idle,    ///< Idle device pages, where they are.
  device,  ///< Also new device pages, and moving idle ones.
  host,    ///< Also host pages.
};

/// Where pages come from, and the owner of the idle ones, which no queued work uses. Every call
/// needs the pool's mutex, and one that may ask the driver a Device::Scope. One that throws loses
/// nothing.
class PageStore {
 public:
  /// The store for a memory mode. Throws `RequestError` if the GPU cannot use that mode.
  [[nodiscard]] static std::unique_ptr<PageStore> open(const gpu::Device& device,
                                                       const Settings& settings, Budget& budget);
  PageStore(const PageStore&) = delete;
  PageStore& operator=(const PageStore&) = delete;
  virtual ~PageStore() = default;

  /// Pages that make `size` bytes in a row, alone or with the caller's free `edges`. The caller
  /// owns them until it gives them back.
  [[nodiscard]] virtual std::optional<std::vector<Extent>> take(const std::vector<Extent>& edges,
                                                                std::uint64_t size,
                                                                Reach reach) = 0;
  /// Idle pages that cannot go back to the driver, and so are best used before any others.
  [[nodiscard]] virtual std::vector<Extent> take_leftovers() { return {}; }
  /// Whole pages, or parts of split ones.
  virtual void give_back(Extent pages);
  /// Takes `bytes` from the driver ahead of need. False if there is no room.
  [[nodiscard]] virtual bool stock(std::uint64_t bytes);
  /// Returns idle pages to the driver, until at most `keep_bytes` of device memory are taken, but
  /// never so that fewer than `least_bytes` are. Idle host pages all go.
  virtual void release(std::uint64_t keep_bytes, std::uint64_t least_bytes) = 0;

  /// What `take` could still get from the driver with Reach::device.
  [[nodiscard]] virtual std::uint64_t room() const = 0;
  /// The largest block that `take` could make with Reach::device if `freed` were idle too.
  [[nodiscard]] virtual std::uint64_t available(const std::vector<Extent>& freed) const = 0;
  /// The size of the largest block that counts as small, which is less than any page.
  [[nodiscard]] virtual std::uint64_t largest_small() const = 0;
  /// Whether its pages are cuMemAlloc's.
  [[nodiscard]] virtual bool is_plain() const { return false; }
  /// Whether idle pages serve a request wherever they lie.
  [[nodiscard]] virtual bool remaps() const { return false; }
  /// Whether a driver allocation starts at `address`; no block may run across it.
  [[nodiscard]] virtual bool is_seam(std::uint64_t /*address*/) const { return false; }
  /// Whether the last `take` that could grow found memory, but no addresses for it.
  [[nodiscard]] virtual bool lacked_addresses() const { return false; }

  /// The primary context has been reset. False if the pages have gone with it; `release` then only
  /// forgets them.
  [[nodiscard]] virtual bool survive_reset() = 0;
  /// If it can, sees that no later block lies at an address whose page has gone back to the driver.
  virtual void retire_address(std::uint64_t /*address*/) {}

  virtual void allow_peer(int ordinal) = 0;
  /// Throws if the block cannot be shared with another process.
  [[nodiscard]] virtual BlockPages pages_of(Extent block) const = 0;

  [[nodiscard]] const ExtentSet& idle(Tier tier) const { return idle_[tier]; }
  [[nodiscard]] PageTable& table() { return table_; }
  [[nodiscard]] std::uint64_t page_bytes() const { return table_.page_bytes(); }
  [[nodiscard]] const StoreCounters& counters() const { return counters_; }

  /// `release` leaves host pages as spares, for the next time that the pool gives up its memory.
  bool keeps_host_pages = false;

 protected:
  PageStore(Budget& budget, std::uint64_t page_bytes) : budget_{budget}, table_{page_bytes} {}

  /// Makes the idle pages within `pages` the caller's.
  [[nodiscard]] std::vector<Extent> remove_idle(Extent pages);

  Budget& budget_;
  PageTable table_;
  PerTier<ExtentSet> idle_;
  StoreCounters counters_;
};

}  // namespace moorage::pool
