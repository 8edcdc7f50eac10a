#pragma once

#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "memory/fit/range_heap.hpp"
#include "memory/pages/budget.hpp"
#include "memory/pages/page_table.hpp"
#include "memory/pages/range_lock.hpp"

namespace moorage::pages {

using pool::kSmallestPage;

/// All the pages that one budget pays for. It takes memory from the driver, and keeps the *spares*,
/// which are pages behind no address. It knows no blocks or streams. Thread-safe.
///
/// Calls that may ask the driver need a Device::Scope. Those that may make host memory can wait for
/// other processes, and so must be made under no lock of the pool's rank or later.
class Space {
 public:
  /// The budget is open.
  Space(const gpu::Device& device, Budget& budget, std::uint64_t page_bytes)
      : device_{device}, budget_{budget}, table_{page_bytes} {}
  Space(const Space&) = delete;
  Space& operator=(const Space&) = delete;
  ~Space();

  [[nodiscard]] const gpu::Device& device() const { return device_; }
  [[nodiscard]] Budget& budget() const { return budget_; }
  [[nodiscard]] PageTable& table() { return table_; }
  [[nodiscard]] RangeLock& marks() { return marks_; }
  [[nodiscard]] std::uint64_t page_bytes() const { return table_.page_bytes(); }

  /// Pins backings for someone who writes them unseen, so that no spare counts as a copy any more.
  void pin(Extent extent) {
    table_.pin(extent);
    forget_copies();
  }

  // ---- Memory that is taken here is the caller's until it is put back or in the table.

  /// A spare, or else new memory, for which spares make way. Nothing if there is no room.
  [[nodiscard]] std::optional<Memory> take(Store store, std::uint64_t bytes);
  /// Never asks the driver. With `copy_of`, only a spare that has that page's data will do.
  [[nodiscard]] std::optional<Memory> take_spare(Store store, std::optional<PageId> copy_of = {});
  /// Counts the device memory that `create` has the driver make for the program. Nothing if that
  /// gives none, or is not called because of the limit. It needs no Scope.
  using Create = std::function<std::optional<gpu::PageHandle>()>;
  [[nodiscard]] std::optional<Memory> adopt(std::uint64_t bytes, bool heeds_limit,
                                            const Create& create);
  /// Makes a spare of a page's worth, and discards any other memory. `copy_of` is the page whose
  /// data the memory still has.
  void put(const Memory& memory, std::optional<PageId> copy_of = {});
  [[nodiscard]] bool can_be_spare(const Memory& memory) const {
    return memory.bytes == page_bytes() && !memory.is_programs;
  }
  /// Returns memory to the driver. If that fails, `release_spares` tries again.
  void discard(const Memory& memory);

  /// Takes pages from the driver until the spares come to `bytes`. False if there is no room.
  bool stock(Store store, std::uint64_t bytes);
  void release_spares(Store store, std::uint64_t keep_bytes = 0);
  [[nodiscard]] std::uint64_t spare_bytes(Store store) const;
  /// The bytes of spares, and of the whole pages that the budget still allows.
  [[nodiscard]] std::uint64_t room(Store store) const {
    return spare_bytes(store) + budget_.room(store, page_bytes());
  }
  /// While it lives, `release_spares` leaves so many bytes more, which a request is waiting for.
  class Reservation {
   public:
    Reservation(Space& space, Store store, std::uint64_t bytes)
        : reserved_{space.reserved_[store]}, bytes_{bytes} {
      reserved_ += bytes_;
    }
    Reservation(const Reservation&) = delete;
    Reservation& operator=(const Reservation&) = delete;
    ~Reservation() { reserved_ -= bytes_; }

   private:
    std::atomic<std::uint64_t>& reserved_;
    std::uint64_t bytes_;
  };
  /// Host spares outlast a release of memory, because the program will give up the GPU again.
  std::atomic<bool> keeps_host_pages{false};

  // ---- For the mover

  /// Memory for a part of a page that is being split. It may pass the limit, since the caller calls
  /// `count` only once the whole page has gone.
  [[nodiscard]] std::optional<Memory> make_part(Store store);
  void count(const Memory& memory);
  /// No spare has any page's data now.
  void forget_copies();
  /// An address that only copies use, and that the memory keeps until it goes back to the driver.
  /// Nothing if the driver is too full to map it.
  [[nodiscard]] std::optional<std::uint64_t> second_address(const Memory& memory);
  /// While `is_read`, a queued copy may read the memory, so it does not go back to the driver.
  void set_being_read(gpu::PageHandle handle, bool is_read);

 private:
  struct Spare {
    Memory memory;
    std::optional<PageId> copy_of;
  };
  struct SecondAddress {
    std::uint64_t address = 0;
    bool is_mapped = false;
    bool is_usable = false;
  };

  [[nodiscard]] std::unique_lock<Mutex<Rank::host_pages>> turn_to_make(Store store);
  [[nodiscard]] std::optional<Memory> make(Store store, std::uint64_t bytes, bool heeds_limit,
                                           const Create& create = {});

  [[nodiscard]] std::optional<Memory> take_unwanted(Store store, std::uint64_t keep_bytes);
  void release(const Memory& memory);
  void drop_second_address(const Memory& memory);

  const gpu::Device& device_;
  Budget& budget_;
  PageTable table_;
  RangeLock marks_;
  PerStore<std::atomic<std::uint64_t>> reserved_;
  Mutex<Rank::host_pages> making_host_memory_;

  mutable Mutex<Rank::pages> mutex_;  ///< Guards what follows. No driver call is made under it.
  PerStore<std::vector<Spare>> spares_;
  PerStore<std::vector<Spare>> discarded_;
  PerStore<std::uint64_t> uncounted_;  ///< Bytes that are being made, and not yet in the budget.
  std::set<gpu::PageHandle> being_read_;
  /// An entry's fields belong to whoever has the memory.
  std::unordered_map<gpu::PageHandle, SecondAddress> second_addresses_;
};

}  // namespace moorage::pages
