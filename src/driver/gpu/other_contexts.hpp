#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <vector>

#include "base/mutex.hpp"
#include "driver/gpu/context.hpp"

namespace moorage::gpu {

/// The process's contexts that are not primary ones. The guard reports each of them; without it we
/// know only those that we find current. Thread-safe.
class OtherContexts {
 public:
  /// While there are none, a default stream's handle names one stream on each GPU.
  [[nodiscard]] static bool exist() { return exist_.load(std::memory_order_relaxed); }

  // The guard's reports. `closed` follows `closing` on the same thread.
  void opened(CUcontext handle, int ordinal, bool is_green);
  void closing(CUcontext handle);
  void closed(CUcontext handle, bool is_gone);

  /// Adds the current context, which is not a primary one, if it is new to us.
  void notice_current(CUcontext handle, int ordinal);

  /// Null for a primary or a green context, or one that the guard has not reported.
  [[nodiscard]] std::shared_ptr<Context> find(CUcontext handle);
  /// Those of a GPU whose work its primary context does not cover: all but the green ones.
  [[nodiscard]] std::vector<std::shared_ptr<Context>> on(int ordinal);
  /// One of those, the current one if possible, for which `try_enter` has succeeded; or null.
  [[nodiscard]] std::shared_ptr<Context> enter_any(int ordinal);

 private:
  static inline constinit std::atomic<bool> exist_{false};

  Mutex<Rank::table> mutex_;
  // A green context is null in both.
  std::map<CUcontext, std::shared_ptr<Context>> reported_;
  std::map<unsigned long long, std::shared_ptr<Context>> noticed_;  ///< By the driver's id.
};

/// Never destroyed.
[[nodiscard]] OtherContexts& other_contexts();

}  // namespace moorage::gpu
