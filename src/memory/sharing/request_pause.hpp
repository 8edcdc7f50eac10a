#pragma once

#include "driver/gpu/gate.hpp"

namespace moorage::peers {

struct RequestPause {
  [[nodiscard]] static bool is_for_good() { return gpu::Gate::has_ended(); }
};

/// Held while a request uses a pool.
class RequestUnderWay {
 public:
  RequestUnderWay() { may_begin_ = static_cast<bool>(pass_); }
  /// Ask only once one is held.
  [[nodiscard]] static bool may_begin() { return may_begin_; }

 private:
  static inline constinit thread_local bool may_begin_ = false;
  gpu::Pass pass_{gpu::Passes::request};
};

}  // namespace moorage::peers
