#pragma once

#include <atomic>
#include <chrono>

namespace moorage::runtime {

/// No errand of another process begins while one lives. It is for the moments in which the driver
/// or a context goes away. Pauses may overlap.
class ErrandPause {
 public:
  ErrandPause() { ++pauses_; }
  ErrandPause(const ErrandPause&) = delete;
  ErrandPause& operator=(const ErrandPause&) = delete;
  ~ErrandPause() { --pauses_; }

  /// False if an errand is still using a pool after `patience`.
  [[nodiscard]] static bool wait_for_errands(std::chrono::milliseconds patience);
  /// Pauses errands for good, and waits for those that are under way.
  static void end_errands();

 private:
  friend class ErrandUnderWay;

  static inline constinit std::atomic<unsigned> pauses_{0};
  static inline constinit std::atomic<unsigned> under_way_{0};
};

/// Held while an errand uses a pool.
class ErrandUnderWay {
 public:
  ErrandUnderWay() { ++ErrandPause::under_way_; }
  ErrandUnderWay(const ErrandUnderWay&) = delete;
  ErrandUnderWay& operator=(const ErrandUnderWay&) = delete;
  ~ErrandUnderWay() { --ErrandPause::under_way_; }

  /// Ask only once one is held.
  [[nodiscard]] static bool may_begin() { return ErrandPause::pauses_ == 0; }
};

}  // namespace moorage::runtime
