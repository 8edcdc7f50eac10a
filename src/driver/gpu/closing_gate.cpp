#include "driver/gpu/closing_gate.hpp"

#include <condition_variable>

namespace moorage::gpu {
namespace {

struct ClosingGate {
  std::mutex mutex;  ///< Nothing is locked under it.
  std::condition_variable changed;
  int passes = 0;
  std::map<int, std::chrono::steady_clock::time_point> closed_until;  ///< By ordinal.
};

/// Never destroyed.
ClosingGate& closing_gate() {
  static auto* const instance = new ClosingGate;
  return *instance;
}

constinit thread_local int nested_passes = 0;

}  // namespace

void PrimaryPass::take() {
  if (nested_passes++ > 0) return;
  ClosingGate& gate = closing_gate();
  std::unique_lock lock{gate.mutex};
  while (!gate.closed_until.empty()) {
    const auto [ordinal, deadline] = *gate.closed_until.begin();
    if (std::chrono::steady_clock::now() < deadline) {
      gate.changed.wait_until(lock, deadline);
    } else {
      gate.closed_until.erase(ordinal);
    }
  }
  ++gate.passes;
}

void PrimaryPass::give_up() {
  if (--nested_passes > 0) return;
  ClosingGate& gate = closing_gate();
  const std::lock_guard lock{gate.mutex};
  if (--gate.passes == 0 && !gate.closed_until.empty()) gate.changed.notify_all();
}

bool primary_may_close(int ordinal, std::chrono::milliseconds patience,
                       std::chrono::milliseconds longest) {
  ClosingGate& gate = closing_gate();
  std::unique_lock lock{gate.mutex};
  gate.closed_until[ordinal] = std::chrono::steady_clock::now() + patience + longest;
  return gate.changed.wait_for(lock, patience, [&] { return gate.passes == 0; });
}

void primary_has_settled(int ordinal) {
  ClosingGate& gate = closing_gate();
  const std::lock_guard lock{gate.mutex};
  gate.closed_until.erase(ordinal);
  gate.changed.notify_all();
}

}  // namespace moorage::gpu
