#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>

// What we need of CUDA after 13.0, whose headers moorage can be built without.
// tests/python/test_entry_points.py holds these layouts to NVIDIA's.

namespace moorage {

/// A CUmemLocationType: a part of one device's memory.
inline constexpr int kLocalityDomain = 6;

/// The device that a location is, or is a part of. It is -1 for the host.
inline CUdevice device_at(const CUmemLocation& location) {
  if (location.type == CU_MEM_LOCATION_TYPE_DEVICE) return location.id;
  // A domain's identifier is two bytes, and the device is the first.
  return static_cast<int>(location.type) == kLocalityDomain ? location.id & 0xff : -1;
}

/// CUDA_FABRIC_COPY_BATCH_OP.
struct FabricCopy {
  enum class Place : std::uint32_t { pointer = 1, endpoint = 2 };  // NOLINT(performance-enum-size)
  struct End {
    Place place;
    CUdeviceptr address;  ///< Of a pointer.
    CUmemLocation hint;
  };

  End source;
  End target;
  std::size_t bytes;
  unsigned flags;
};

}  // namespace moorage
