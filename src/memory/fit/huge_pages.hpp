#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <new>
#include <vector>

namespace moorage::pool {

inline constexpr std::size_t kHugePage = std::size_t{2} << 20;

/// Puts large tables on huge host pages. Read at random, they would miss the TLB at every access.
template <typename T>
struct HugePageAllocator {
  using value_type = T;

  HugePageAllocator() = default;
  template <typename U>
  explicit HugePageAllocator(const HugePageAllocator<U>& /*other*/) {}

  // NOLINTBEGIN(bugprone-sizeof-expression): T may be a pointer.
  T* allocate(std::size_t count) {
    void* table = ::operator new(count * sizeof(T), alignment(count));
    if (count * sizeof(T) >= kHugePage) madvise(table, count * sizeof(T), MADV_HUGEPAGE);
    return static_cast<T*>(table);
  }
  void deallocate(T* table, std::size_t count) {
    ::operator delete(static_cast<void*>(table), alignment(count));
  }
  static std::align_val_t alignment(std::size_t count) {
    return std::align_val_t{count * sizeof(T) >= kHugePage ? kHugePage : alignof(T)};
  }
  // NOLINTEND(bugprone-sizeof-expression)

  friend bool operator==(HugePageAllocator, HugePageAllocator) { return true; }
};

template <typename T>
using HugeVector = std::vector<T, HugePageAllocator<T>>;

}  // namespace moorage::pool
