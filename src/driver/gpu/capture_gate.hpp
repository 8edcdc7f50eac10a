#pragma once

#include <memory>

#include "driver/gpu/gate.hpp"

namespace moorage::gpu {

/// The gate, for those who care only about captures.
struct CaptureGate {
  using Pass = std::unique_ptr<BetweenCaptures>;

  [[nodiscard]] static bool is_informed() { return Gate::sees_captures(); }
  [[nodiscard]] static bool is_surely_open() { return Gate::rules_out_captures(); }
  [[nodiscard]] static bool may_be_own_capture() { return Gate::may_be_own_capture(); }
  [[nodiscard]] static Pass pass(std::chrono::seconds patience = {}) {
    auto closing = std::make_unique<BetweenCaptures>(patience);
    return *closing ? std::move(closing) : nullptr;
  }
};
[[nodiscard]] inline CaptureGate capture_gate() { return {}; }

}  // namespace moorage::gpu
