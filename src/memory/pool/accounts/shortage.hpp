#pragma once

#include <cstdint>
#include <exception>
#include <vector>

#include "moorage/moorage.h"

namespace moorage::pool {

class Observer;

/// A request that found no memory, and where the memory was at that moment. Sizes are in bytes.
struct Shortage : std::exception {
  const Observer* observer = nullptr;  ///< The pool's, which may know more of who holds what.
  int device = 0;
  std::uint64_t wanted = 0;
  bool was_initial_size = false;  ///< What failed was taking the pool's configured size.
  bool lacked_addresses = false;

  moorage_stats pool{};
  std::vector<moorage_client_stats> clients;
  // With the live and the waiting bytes, these four make up all that the pool has.
  std::uint64_t kept_for_graphs = 0;
  std::uint64_t behind_capture = 0;  ///< Free, but it cannot change hands until a capture ends.
  std::uint64_t free = 0;
  std::uint64_t stranded = 0;  ///< Free, in pages that live blocks touch.

  std::uint64_t gpu_size = 0;  ///< Zero unless the request would have passed it.
  std::uint64_t left_of_gpu_size = 0;
  std::uint64_t host_limit = 0;  ///< Zero if the pool never uses host memory.
  std::uint64_t headroom = 0;
  std::uint64_t device_free = 0;
  std::uint64_t device_total = 0;
};

}  // namespace moorage::pool
