#include "runtime/native/returner.hpp"

#include <pthread.h>

#include <chrono>
#include <cstdlib>
#include <map>
#include <thread>
#include <utility>

#include "base/quiet_thread.hpp"
#include "driver/gpu/gate.hpp"
#include "runtime/native/origins.hpp"
#include "runtime/process/pools.hpp"

namespace moorage::native {
namespace {

using namespace std::chrono_literals;

constexpr std::uint64_t kWorthReturning = 64_MiB;
/// Memory goes back when it has been unused for a whole period. That is shorter than another
/// process takes to start CUDA.
constexpr auto kShortestPeriod = 100ms;
/// Mapping costs some 6 ms a GiB, so the period doubles whenever the program soon wants it again.
constexpr auto kLongestPeriod = 6400ms;
constexpr int kPeriodsThatAreSoon = 10;

constinit Mutex<Rank::job> working;

/// By device: what was to go back while the GPU might still use it. Under `working`.
std::map<int, std::uint64_t>& debts() {
  static auto* const instance = new std::map<int, std::uint64_t>;
  return *instance;
}

void pay(int device, std::uint64_t& debt) {
  if (debt == 0) return;
  const gpu::Pass pass{gpu::Passes::move, gpu::only_gpu(device)};
  if (!pass) return;
  const auto amount = pool::Amount::up_to(std::exchange(debt, 0));
  debt = runtime::shared_pool(device).release(amount, pool::Wait::a_moment()).after_queued_work;
}

class Returner {
 public:
  [[nodiscard]] std::chrono::milliseconds period() const { return period_; }

  void look() {
    std::map<int, std::uint64_t> unused;  // By device.
    std::unique_lock lock{origins().mutex};
    std::uint64_t needed = 0;
    std::vector<std::uint64_t> floors;
    for (Origin& origin : origins().all()) {
      const std::uint64_t peak = origin.end_period();
      needed += peak;
      floors.push_back(std::max(peak, origin.threshold()));
      unused[origin.source().device] += origin.kept_above(floors.back());
    }
    std::erase_if(unused, [](const auto& device) { return device.second < kWorthReturning; });
    for (std::size_t i = 0; i < floors.size(); ++i) {
      Origin& origin = origins().all()[i];
      if (unused.contains(origin.source().device)) origin.keep_at_most(floors[i]);
    }
    lock.unlock();

    periods_to_watch_ = std::max(periods_to_watch_ - 1, 0);
    if (periods_to_watch_ > 0 && needed >= regretted_at_) {
      period_ = std::min(2 * period_, kLongestPeriod);
      periods_to_watch_ = 0;
    }
    for (const auto& [device, bytes] : unused) {
      debts()[device] += bytes;
      regretted_at_ = needed + bytes / 2;
      periods_to_watch_ = kPeriodsThatAreSoon;
    }
    for (auto& [device, debt] : debts()) pay(device, debt);
  }

 private:
  std::chrono::milliseconds period_ = kShortestPeriod;
  int periods_to_watch_ = 0;
  std::uint64_t regretted_at_ = 0;  ///< The use that would show the last return to be a mistake.
};

void return_unused_memory() {
  pthread_setname_np(pthread_self(), "moorage-return");
  for (Returner returner; !gpu::Gate::has_ended();) {
    std::this_thread::sleep_for(returner.period());
    const std::lock_guard lock{working};
    gpu::if_possible([&] { returner.look(); });
  }
}

}  // namespace

void watch_for_unused_memory(std::uint64_t used_bytes) {
  static constinit std::atomic<bool> has_started{false};
  if (used_bytes < kWorthReturning || has_started.exchange(true)) return;
  gpu::if_possible([] { start_quiet_thread(return_unused_memory); });
}

void return_now(int device, std::uint64_t bytes) {
  const std::lock_guard lock{working};
  std::uint64_t& debt = debts()[device];
  debt += bytes;
  pay(device, debt);
  watch_for_unused_memory(debt);
}

void forgive_debt(int device) {
  const std::lock_guard lock{working};
  debts().erase(device);
}

}  // namespace moorage::native
