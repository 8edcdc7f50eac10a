#include "driver/gpu/closing_gate.hpp"

#include <algorithm>

#include "base/mutex.hpp"
#include "base/quiet_thread.hpp"

namespace moorage::gpu {
namespace {

struct ClosingGate {
  Mutex<Rank::leaf> mutex;
  Condition changed;
  int passes = 0;
  std::list<std::chrono::steady_clock::time_point> deadlines;  ///< One for each closing.
};

/// Never destroyed.
ClosingGate& closing_gate() {
  static auto* const instance = new ClosingGate;
  return *instance;
}

constinit std::atomic<bool> are_peers_expected{false};
/// A closing counts as one, so that its thread does not wait for itself.
constinit thread_local int nested_passes = 0;

}  // namespace

PrimaryPass::PrimaryPass() {
  if (nested_passes++ > 0) return;
  shield_.emplace();
  is_counted_ = OtherContexts::exist() || are_peers_expected.load(std::memory_order_relaxed);
  if (!is_counted_) return;
  ClosingGate& gate = closing_gate();
  std::unique_lock lock{gate.mutex};
  while (!gate.deadlines.empty()) {
    const auto deadline = std::ranges::max(gate.deadlines);
    if (std::chrono::steady_clock::now() >= deadline) break;
    gate.changed.wait_until(lock, deadline);
  }
  ++gate.passes;
}

PrimaryPass::~PrimaryPass() {
  --nested_passes;
  if (!is_counted_) return;
  ClosingGate& gate = closing_gate();
  const std::lock_guard lock{gate.mutex};
  if (--gate.passes == 0 && !gate.deadlines.empty()) gate.changed.notify_all();
}

void PrimaryPass::expect_peers() { are_peers_expected = true; }

bool is_guest_thread() { return nested_passes > 0 || QuietThread::is_this_one(); }

PrimaryClosing::PrimaryClosing(std::chrono::milliseconds longest) {
  ClosingGate& gate = closing_gate();
  const std::lock_guard lock{gate.mutex};
  deadline_ =
      gate.deadlines.insert(gate.deadlines.end(), std::chrono::steady_clock::now() + longest);
  ++nested_passes;
}

PrimaryClosing::~PrimaryClosing() {
  --nested_passes;
  ClosingGate& gate = closing_gate();
  const std::lock_guard lock{gate.mutex};
  gate.deadlines.erase(deadline_);
  gate.changed.notify_all();
}

bool PrimaryClosing::wait_for_passes(std::chrono::milliseconds patience) {
  ClosingGate& gate = closing_gate();
  std::unique_lock lock{gate.mutex};
  return gate.changed.wait_for(lock, patience, [&] { return gate.passes == 0; });
}

bool has_driver_shut_down() noexcept try {
  CUcontext context = nullptr;
  return cuda().cuCtxGetCurrent(&context) == CUDA_ERROR_DEINITIALIZED;
} catch (const std::exception&) {
  return true;
}

}  // namespace moorage::gpu
