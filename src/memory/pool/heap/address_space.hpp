#pragma once

#include <cstdint>
#include <vector>

#include "memory/fit/block_map.hpp"
#include "memory/fit/extent_set.hpp"

namespace moorage::pool {

/// The addresses that a pool has reserved, apart for each size class, and the holes among them:
/// those with no page behind them. Every call needs the pool's mutex and a Device::Scope.
class AddressSpace {
 public:
  /// `capacity` is the most memory that the pool could ever have, in bytes.
  AddressSpace(std::uint64_t capacity, std::uint64_t page_bytes);
  AddressSpace(const AddressSpace&) = delete;
  AddressSpace& operator=(const AddressSpace&) = delete;
  /// No page may be mapped any more.
  ~AddressSpace();

  [[nodiscard]] ExtentSet& holes() { return holes_; }
  [[nodiscard]] std::vector<Extent> holes_for(SizeClass size_class) const;

  /// Adds a hole that a block of `size` bytes fits in. False if the process has no such addresses.
  [[nodiscard]] bool grow(std::uint64_t size, SizeClass size_class);
  /// Returns the reservations that are all hole, except each class's oldest if `keeps_oldest`.
  void shrink(bool keeps_oldest);

 private:
  struct Reservation {
    Extent usable;
    SizeClass size_class;
  };

  std::uint64_t capacity_;
  std::uint64_t page_bytes_;
  std::vector<Reservation> reservations_;  ///< Oldest first.
  ExtentSet holes_;
};

}  // namespace moorage::pool
