#pragma once

#include <fstream>

#include "driver/link/guard_link.hpp"
#include "memory/pool_contract/fixture.hpp"
#include "moorage/simulator.h"

namespace moorage::testing {

/// For what holds only under the guard. Every other case runs both with and without it.
using Guarded = PoolTest;

inline bool has_guard() { return guard_link() != nullptr; }

/// Stands for a kernel that uses the block and has not run yet. It stalls the stream.
inline void queue_use(CUstream stream, void* block, std::uint64_t bytes) {
  EXPECT_EQ(moorage_sim_hold(stream), 0);
  EXPECT_EQ(moorage_sim_use(stream, address_of(block), bytes, nullptr), 0);
}

inline bool is_busy(void* block, std::uint64_t bytes) {
  return moorage_sim_range_busy(address_of(block), bytes) != 0;
}

/// In bytes: the process's addresses, and the part of them that is in memory.
inline std::pair<std::uint64_t, std::uint64_t> process_size() {
  std::uint64_t addresses = 0;
  std::uint64_t resident = 0;
  std::ifstream{"/proc/self/statm"} >> addresses >> resident;
  const auto page_bytes = static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
  return {addresses * page_bytes, resident * page_bytes};
}

}  // namespace moorage::testing
