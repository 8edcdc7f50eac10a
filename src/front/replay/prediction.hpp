#pragma once

#include <functional>

#include "front/replay/rehearsal.hpp"
#include "memory/paging/pager.hpp"

namespace moorage {

/// What paging would cost. The policy is the pool's own, but the GPU and its link are a model.
struct Prediction {
  std::uint64_t paged_in_bytes = 0;
  std::uint64_t paged_out_bytes = 0;
  std::uint64_t in_place_bytes = 0;  ///< That work reads or writes where they lie, on the host.
  /// Times over those with room: of the whole log, and of the later half of its work, when the
  /// job has set itself up and the policy has learnt.
  double slowdown = 1;
  double warm_slowdown = 1;
  /// The model's pager planned less often than the real one would, to stay within its budget.
  bool has_skipped_plans = false;
};

/// `progress` is told the share played so far.
[[nodiscard]] Prediction predict(const Rehearsal& rehearsal, paging::Mode mode,
                                 const std::function<void(double)>& progress = {});

}  // namespace moorage
