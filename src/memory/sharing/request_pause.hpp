#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace moorage::peers {

/// No request of another process begins while one lives. It is for the moments in which the driver
/// or a context goes away. Pauses may overlap.
class RequestPause {
 public:
  RequestPause() { ++pauses_; }
  RequestPause(const RequestPause&) = delete;
  RequestPause& operator=(const RequestPause&) = delete;
  ~RequestPause() { --pauses_; }

  /// False if a request is still using a pool after `patience`.
  [[nodiscard]] static bool wait_for_requests(std::chrono::milliseconds patience) {
    const auto deadline = std::chrono::steady_clock::now() + patience;
    while (under_way_ > 0) {
      if (std::chrono::steady_clock::now() >= deadline) return false;
      std::this_thread::sleep_for(std::chrono::milliseconds{1});
    }
    return true;
  }
  /// Pauses requests for good, and waits for those that are under way.
  static void end_requests() {
    is_for_good_ = true;
    static_cast<void>(wait_for_requests(std::chrono::seconds{10}));
  }
  [[nodiscard]] static bool is_for_good() { return is_for_good_; }

 private:
  friend class RequestUnderWay;

  static inline constinit std::atomic<unsigned> pauses_{0};
  static inline constinit std::atomic<unsigned> under_way_{0};
  static inline constinit std::atomic<bool> is_for_good_{false};
};

/// Held while a request uses a pool.
class RequestUnderWay {
 public:
  RequestUnderWay() { ++RequestPause::under_way_; }
  RequestUnderWay(const RequestUnderWay&) = delete;
  RequestUnderWay& operator=(const RequestUnderWay&) = delete;
  ~RequestUnderWay() { --RequestPause::under_way_; }

  /// Ask only once one is held.
  [[nodiscard]] static bool may_begin() {
    return RequestPause::pauses_ == 0 && !RequestPause::is_for_good_;
  }
};

}  // namespace moorage::peers
