#pragma once

#include <cstdint>

#include "memory/pool/exports.hpp"

namespace moorage::native {

/// Names one life of a region, and pins nothing. Caches of registered memory notice by it that an
/// address has a new owner. It is never one of the driver's ids, which count from one.
[[nodiscard]] std::uint64_t buffer_id_of(const pool::Region& region);

}  // namespace moorage::native
