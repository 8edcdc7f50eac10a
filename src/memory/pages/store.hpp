#pragma once

#include <array>
#include <cstdint>

#include "driver/gpu/virtual_memory.hpp"

namespace moorage::pages {

/// A place that keeps the bytes of pages. `Budget` has each store's limit.
enum class Store : std::uint8_t {
  device,
  host,  ///< Pinned memory, which kernels use in place across the link.
};
/// The fastest first.
inline constexpr std::array kStores{Store::device, Store::host};

template <typename T>
struct PerStore {
  constexpr T& operator[](Store store) { return values[static_cast<std::size_t>(store)]; }
  constexpr const T& operator[](Store store) const {
    return values[static_cast<std::size_t>(store)];
  }
  std::array<T, kStores.size()> values{};
};

struct StoreTraits {
  gpu::Location location;  ///< Where the driver makes the store's memory.
  bool kernels_reach;      ///< Whether its pages stay mapped, for kernels to use.
};
inline constexpr PerStore<StoreTraits> kTraits{{{
    {.location = gpu::Location::device, .kernels_reach = true},
    {.location = gpu::Location::host, .kernels_reach = true},
}}};

/// What one handle of the driver names. The driver maps, exports and frees it only as a whole.
struct Memory {
  gpu::PageHandle handle = 0;
  std::uint64_t bytes = 0;
  Store store = Store::device;
  bool is_programs = false;  ///< The program has chosen its properties, so it is never a spare.
};

}  // namespace moorage::pages
