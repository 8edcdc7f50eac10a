#include "runtime/process/errand_pause.hpp"

#include <thread>

namespace moorage::runtime {

bool ErrandPause::wait_for_errands(std::chrono::milliseconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (under_way_ > 0) {
    if (std::chrono::steady_clock::now() >= deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds{1});
  }
  return true;
}

void ErrandPause::end_errands() {
  ++pauses_;
  static_cast<void>(wait_for_errands(std::chrono::seconds{10}));
}

}  // namespace moorage::runtime
