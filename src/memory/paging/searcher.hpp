#pragma once

#include "driver/gpu/address_search.hpp"
#include "memory/paging/traffic.hpp"

namespace moorage::paging {

/// Makes the searches on which a pool's `Trust` rests. Thread-safe.
class Searcher {
 public:
  Searcher(pool::Pool& pool, Traffic& traffic) : pool_{pool}, traffic_{traffic} {}

  /// Drains the GPU for one. Pages that are moving go on. The caller has no lock, and no pass for
  /// work.
  void search();
  /// Makes one in the caller's standstill, if it can be afforded.
  void search_drained();
  /// As `gpu::Kernel::compile`.
  void compile();

 private:
  using Range = gpu::AddressSearch::Range;

  [[nodiscard]] Traffic::Findings find_in(const Traffic::Unsearched& unsearched);
  [[nodiscard]] std::optional<std::vector<Range>> memory_of(const std::vector<Extent>& extents);
  [[nodiscard]] gpu::AddressSearch::Windows windows();

  pool::Pool& pool_;
  Traffic& traffic_;
  std::atomic<bool> is_draining_{false};

  // Whoever has closed the gate to work and seen it empty may use these.
  gpu::AddressSearch search_;
  std::vector<Range> globals_;
  std::set<std::uint64_t> runs_of_globals_;
  /// The granules that addresses have led to since the last search of all memory. One stays when
  /// its block is freed: a program need not write a table again for a new block in the same place.
  pool::ExtentSet granules_;
};

}  // namespace moorage::paging
