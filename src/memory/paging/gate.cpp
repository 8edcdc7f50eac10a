#include "memory/paging/gate.hpp"

namespace moorage::paging {
namespace {

constinit thread_local bool is_inside_gate = false;

}  // namespace

Gate& gate() {
  static auto* const instance = new Gate;
  return *instance;
}

void Gate::enter() {
  std::unique_lock lock{mutex_};
  opened_.wait(lock, [this] { return closers_ == 0; });
  ++inside_;
  ++entries_;
  is_inside_gate = true;
}

void Gate::leave() {
  const std::lock_guard lock{mutex_};
  --inside_;
  is_inside_gate = false;
}

bool Gate::is_empty() {
  const std::lock_guard lock{mutex_};
  return inside_ == (is_inside_gate ? 1 : 0);
}

std::uint64_t Gate::entries() {
  const std::lock_guard lock{mutex_};
  return entries_;
}

Gate::Closed::Closed(Gate& gate) : gate_{gate} {
  const std::lock_guard lock{gate_.mutex_};
  ++gate_.closers_;
}

Gate::Closed::~Closed() {
  const std::lock_guard lock{gate_.mutex_};
  if (--gate_.closers_ == 0) gate_.opened_.notify_all();
}

}  // namespace moorage::paging
