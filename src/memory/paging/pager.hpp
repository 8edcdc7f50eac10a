#pragma once

#include "memory/paging/prefetcher.hpp"

namespace moorage::paging {

/// A pool's residency, led by the program's launches. It costs nothing until it is engaged, which
/// is while the pool has host pages. Thread-safe, and never destroyed.
class Pager final : public Residency {
 public:
  /// The pool has started and maps pages.
  Pager(pool::Pool& pool, Mode mode);

  /// False only if the call is sure to leave the pool's pages alone.
  [[nodiscard]] bool is_reached_by(const Work& work, const CallArguments& arguments) const;

  /// Records a call, and brings in the pages that are worth it.
  void prepare(const Work& work, const CallArguments& arguments, Launch& launch);
  /// Then, with the call's pass for work: as `Traffic::admit`.
  void admit(const Work& work, const CallArguments& arguments, Launch& launch);
  void note_escapes(const CallArguments& arguments);

 private:
  /// Gives the pages that are worth fetching, and that the prefetcher has not brought in time.
  [[nodiscard]] std::vector<Extent> await_prefetch(const std::vector<Extent>& absent);

  Forecast forecast_;
  Traffic traffic_;
  Prefetcher prefetcher_;
};

}  // namespace moorage::paging
