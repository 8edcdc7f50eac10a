// Standstills in which the pool splits pages.
#include <algorithm>
#include <thread>

#include "memory/paging/pager.hpp"

namespace moorage::paging {

void Pager::split_pages(std::chrono::seconds patience,
                        const std::function<void(const pool::Splitter&)>& action) {
  const auto in_a_standstill = [&] {
    const Standstill standstill{*this};
    if (standstill.obstacle != Obstacle::none) return Outcome{.obstacle = standstill.obstacle};
    const auto scope = pool_.enter();
    action([&](PageId page, const std::vector<Extent>& kept) { return mover_.split(page, kept); });
    return Outcome{};
  };
  const bool was_engaged = is_engaged_;
  const auto began = Clock::now();
  while (outwait(command(in_a_standstill).obstacle, began, patience)) {
  }
  const std::lock_guard moving{moving_};
  if (!was_engaged && is_engaged_ && !is_displaced_) disengage();
}

/// Waits with the gate open. True if another try is worth it.
bool Pager::outwait(Obstacle obstacle, Clock::time_point began, std::chrono::seconds patience) {
  if (Clock::now() >= began + patience) return false;
  if (obstacle == Obstacle::capture) {
    if (gpu::capture_gate().may_be_own_capture()) return false;
    const auto left = std::chrono::ceil<std::chrono::seconds>(began + patience - Clock::now());
    std::this_thread::yield();
    return gpu::capture_gate().pass(left) != nullptr;
  }
  while (obstacle == Obstacle::endless_work) {
    std::this_thread::sleep_for(std::chrono::milliseconds{1});
    const gpu::OwnCalls own;
    const std::lock_guard moving{moving_};
    if (phase_ >= Phase::closing || !guarded([this] { poll(); })) return false;
    const std::lock_guard lock{mutex_};
    if (!stuck_) return true;
    // So a kernel that never ends costs only the first caller this wait.
    if (Clock::now() >= std::min(began, stuck_->since) + patience) return false;
  }
  return false;
}

}  // namespace moorage::paging
