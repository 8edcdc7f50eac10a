#include "driver/gpu/capture_gate.hpp"

namespace moorage::gpu {
namespace {

/// `CaptureGate::closings_` when this thread last began a capture.
constinit thread_local std::uint64_t own_closing = 0;

}  // namespace

CaptureGate& capture_gate() {
  static auto* const instance = new CaptureGate;
  return *instance;
}

void CaptureGate::set_informed(bool informed) {
  const std::lock_guard lock{mutex_};
  is_informed_ = informed;
  is_surely_open_ = informed && captures_ == 0;
}

void CaptureGate::capture_begins() {
  std::unique_lock lock{mutex_};
  ++beginning_;
  changed_.wait(lock, [this] { return passes_ == 0; });
  --beginning_;
  is_surely_open_ = false;
  own_closing = closings_ += captures_ == 0 ? 1 : 0;
  if (captures_++ > 0) return;
  for (const auto& [owner, action] : actions_) action();
}

void CaptureGate::capture_ended() {
  const std::lock_guard lock{mutex_};
  is_surely_open_ = --captures_ == 0 && is_informed_;
  changed_.notify_all();
}

CaptureGate::Pass CaptureGate::pass(std::chrono::seconds patience) {
  std::unique_lock lock{mutex_};
  // Those who can wait give way, so that their passes, which are long, cannot starve a capture.
  if (patience.count() > 0) {
    changed_.wait_for(lock, patience, [this] { return captures_ + beginning_ == 0; });
  }
  if (captures_ > 0) return nullptr;
  ++passes_;
  return Pass{this};
}

bool CaptureGate::may_be_own_capture() {
  const std::lock_guard lock{mutex_};
  return captures_ > 0 && own_closing == closings_;
}

void CaptureGate::Leave::operator()(CaptureGate* gate) const {
  const std::lock_guard lock{gate->mutex_};
  --gate->passes_;
  gate->changed_.notify_all();
}

void CaptureGate::before_captures(const void* owner, std::function<void()> action) {
  const std::lock_guard lock{mutex_};
  actions_[owner] = std::move(action);
}

void CaptureGate::forget(const void* owner) {
  const std::lock_guard lock{mutex_};
  actions_.erase(owner);
}

}  // namespace moorage::gpu
