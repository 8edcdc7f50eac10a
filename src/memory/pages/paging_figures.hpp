#pragma once

#include <atomic>
#include <cstdint>

#include "memory/pages/store.hpp"

namespace moorage::pages {

/// What moving a pool's live pages has cost so far.
struct PagingFigures {
  std::uint64_t paged_in_bytes = 0;   ///< Copied from the host to the GPU.
  std::uint64_t paged_out_bytes = 0;  ///< Copied from the GPU to the host.
  std::uint64_t stalled_ns = 0;       ///< For which the GPU had no work, because pages were moving.
  bool is_asleep = false;
};

/// The same, as the pager keeps it for any thread to read.
struct PagingCounters {
  std::atomic<std::uint64_t> paged_in_bytes{0};
  std::atomic<std::uint64_t> paged_out_bytes{0};
  std::atomic<std::uint64_t> stalled_ns{0};
  std::atomic<bool> is_asleep{false};

  [[nodiscard]] std::atomic<std::uint64_t>& copied_to(Store store) {
    return store == Store::device ? paged_in_bytes : paged_out_bytes;
  }
  [[nodiscard]] PagingFigures read() const {
    return {paged_in_bytes, paged_out_bytes, stalled_ns, is_asleep};
  }
};

}  // namespace moorage::pages
