#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <memory>

#include "base/mutex.hpp"

namespace moorage::gpu {

/// Keeps calls that cover a whole context apart from stream captures, which they would ruin. A
/// capture can spread to any GPU through events, so there is one gate for the process. Thread-safe.
class CaptureGate {
 public:
  /// Whether the guard reports every capture. If not, a pass proves nothing.
  [[nodiscard]] bool is_informed() const { return is_informed_; }
  void set_informed(bool informed);
  /// Whether it is informed, and no capture is under way.
  [[nodiscard]] static bool is_surely_open() {
    return is_surely_open_.load(std::memory_order_relaxed);
  }

  // The guard's reports. The first comes before the driver hears of the capture.
  void capture_begins();
  void capture_ended();

  struct Leave {
    void operator()(CaptureGate* gate) const;
  };
  /// No capture is under way, and none begins while it lives.
  using Pass = std::unique_ptr<CaptureGate, Leave>;
  /// Null if a capture is still under way after `patience`.
  [[nodiscard]] Pass pass(std::chrono::seconds patience = {});

  /// Whether this thread may have begun one of the captures that are under way.
  [[nodiscard]] bool may_be_own_capture();

  /// `action` runs, as if with a pass, just before a capture begins beside no other. It must not
  /// throw or use the gate.
  void before_captures(const void* owner, std::function<void()> action);
  void forget(const void* owner);

 private:
  static inline constinit std::atomic<bool> is_surely_open_{false};

  std::atomic<bool> is_informed_{false};
  Mutex<Rank::gate> mutex_;  ///< Held while the actions run.
  Condition changed_;
  unsigned captures_ = 0;
  std::uint64_t closings_ = 0;  ///< The times that a capture began beside no other.
  unsigned beginning_ = 0;      ///< Captures that wait for the passes to end.
  unsigned passes_ = 0;
  std::map<const void*, std::function<void()>> actions_;
};

/// Never destroyed.
[[nodiscard]] CaptureGate& capture_gate();

}  // namespace moorage::gpu
