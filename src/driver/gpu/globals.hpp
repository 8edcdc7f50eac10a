#pragma once

#include <set>
#include <vector>

#include "driver/gpu/address_search.hpp"

// `__device__` and `__constant__` variables of less than 2 MiB. The driver's own allocations of
// that size cannot be told from them, and count too. Thread-safe.
namespace moorage::gpu {

/// Those of one GPU that lie in `window` and may hold an address. It takes some milliseconds, and
/// needs a Device::Scope and a drained GPU.
///
/// The driver has no call that lists them. But it packs them into runs of 2 MiB, from the start and
/// at multiples of 256 bytes, and gives the bounds of each when it is asked about an address in it.
/// A run whose first variable has been unloaded is found only if it is among the `known`, which
/// the call replaces with those that it has met.
[[nodiscard]] std::vector<AddressSearch::Range> find_globals(AddressSearch::Range window,
                                                             int ordinal,
                                                             std::set<std::uint64_t>& known);

/// Notes that the current GPU's kernels have an address. True if it is in a variable that
/// `named_globals` has given.
[[nodiscard]] bool name_global(std::uint64_t address);
/// Those of one GPU that have been named and still exist.
[[nodiscard]] std::vector<AddressSearch::Range> named_globals(int ordinal);

}  // namespace moorage::gpu
