#pragma once

#include <span>
#include <unordered_map>

#include "memory/program/program_area.hpp"

namespace moorage::program {

/// The process's allocations, by the program's handles and addresses. It records the calls that the
/// driver has accepted, and holds one of the driver's references until an allocation ends.
/// Thread-safe.
class ProgramMemory {
 public:
  // ---- Handles

  /// Takes over counted memory as one allocation, in this order, and gives the program's handle.
  [[nodiscard]] Handle add(const pool::Client& client, const CUmemAllocationProp& properties,
                           std::span<const pages::Memory> pieces, std::optional<Pin> pin);
  /// The program's handle for one that the driver has just given, of memory that is no pool's.
  [[nodiscard]] Handle name_for(Handle foreign);
  /// Null for a handle that is the driver's alone.
  [[nodiscard]] std::shared_ptr<Allocation> find(Handle name) const;
  /// These two are false if there was no reference to add to or to take.
  [[nodiscard]] bool retain(Allocation& allocation);
  [[nodiscard]] bool release(Allocation& allocation);
  /// Returns the memory to the driver, if it has no reference and no mapping. With none held still.
  void end_if_unused(const std::shared_ptr<Allocation>& allocation);

  // ---- Mappings. The allocations are held still from before the driver's call until its record.

  /// The mappings that `extent` touches, in order.
  [[nodiscard]] std::vector<Mapping> mappings_in(Extent extent) const;
  [[nodiscard]] std::optional<Mapping> mapping_at(std::uint64_t address) const;
  void note_mapped(const std::shared_ptr<Allocation>& allocation, Extent extent);
  /// `before` is what `mappings_in` gave before the call. Another thread may have mapped there
  /// since.
  void note_unmapped(Extent extent, std::span<const Mapping> before);
  void note_access(Extent extent, std::span<const CUmemAccessDesc> access);
  /// Gives the identifier that the mapping there had first: `value`, unless it has been asked
  /// before.
  [[nodiscard]] std::uint64_t keep_identifier(std::uint64_t address, CUpointer_attribute which,
                                              std::uint64_t value);

  // ---- Pins

  /// Keeps an allocation where it is until `unshare`. It is not in flight.
  void share(Allocation& allocation);
  void unshare(Allocation& allocation);
  /// The bytes on a pool's GPU that cannot leave it.
  struct Pinned {
    Pin pin;
    const pool::Client* client;
    std::uint64_t bytes = 0;
  };
  [[nodiscard]] std::vector<Pinned> pinned_in(const pool::Pool& pool) const;

  // ---- For the pager

  /// What a kernel that is given an address probably uses, in table addresses.
  struct Operand {
    const pool::Pool* pool;
    Extent allocation;
    std::uint64_t address;
    bool is_first;  ///< No launch has named the allocation before.
    /// In a range that grows by equal steps, a buffer may run on through the next mappings, up to
    /// one that a launch has named.
    std::vector<Extent> beyond;
  };
  [[nodiscard]] std::optional<Operand> name_operand(std::uint64_t address);
  /// False for most addresses that are in no mapping. It takes no lock.
  [[nodiscard]] bool may_hold(Extent extent) const {
    return extent.start < highest_.load(std::memory_order_relaxed) &&
           extent.end > lowest_.load(std::memory_order_relaxed);
  }

  // ---- For the areas, by table address

  /// Null if there is none.
  [[nodiscard]] std::shared_ptr<Allocation> around(const ProgramArea& area,
                                                   std::uint64_t address) const;
  [[nodiscard]] std::vector<Mapping> mappings_of(const ProgramArea& area,
                                                 std::uint64_t address) const;

 private:
  // These need the mutex.
  [[nodiscard]] Handle enter(const std::shared_ptr<Allocation>& allocation, Handle wanted);
  void attach(Mapping mapping);
  void detach(Extent extent, std::uint64_t last_serial);
  static void update_pin(Allocation& allocation);

  mutable Mutex<Rank::table> mutex_;
  std::map<int, ProgramArea> areas_;  ///< By ordinal.
  std::unordered_map<Handle, std::shared_ptr<Allocation>> by_name_;
  std::map<std::uint64_t, Mapping> mappings_;  ///< By their start.
  std::uint64_t last_serial_ = 0;
  std::atomic<std::uint64_t> lowest_{UINT64_MAX};
  std::atomic<std::uint64_t> highest_{0};
};

/// Never destroyed.
[[nodiscard]] ProgramMemory& program_memory();

[[nodiscard]] Allocations allocations_of(std::span<const Mapping> mappings);

}  // namespace moorage::program
