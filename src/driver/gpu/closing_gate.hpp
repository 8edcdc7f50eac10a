#pragma once

#include <chrono>
#include <list>
#include <optional>

#include "base/shield.hpp"
#include "driver/gpu/other_contexts.hpp"

// The pool works in a GPU's primary context while that is open, whichever context the program calls
// from. So a thread in another context must stay out of the pool while the primary one closes. A
// thread in the primary context needs no such care: it has a reference to that.

namespace moorage::gpu {

/// The frame of all that the pool does inside one of the program's driver calls, off the common
/// path. It is a `Shield`, and makes the thread a guest (see `is_guest_thread`).
///
/// It waits while a primary context is closing, and then delays the next closing. Take it before
/// any lock. Passes nest, and take no lock in a program that has only one context.
class PrimaryPass {
 public:
  PrimaryPass();
  PrimaryPass(const PrimaryPass&) = delete;
  PrimaryPass& operator=(const PrimaryPass&) = delete;
  ~PrimaryPass();

  /// From now on, the work for one GPU may use another GPU's primary context.
  static void expect_peers();

 private:
  std::optional<Shield> shield_;  ///< Only the outermost has one.
  bool is_counted_ = false;
};

/// Whether this thread has a pass, or is one of our own. Such a thread works in the contexts that
/// the program has. Any other is a caller of the C API, for which the primary context is opened.
[[nodiscard]] bool is_guest_thread();

/// Holds back other threads' new passes while it lives, or for `longest`: the driver may be waiting
/// for work that waits for one of those threads. Closings may overlap.
class PrimaryClosing {
 public:
  explicit PrimaryClosing(std::chrono::milliseconds longest);
  PrimaryClosing(const PrimaryClosing&) = delete;
  PrimaryClosing& operator=(const PrimaryClosing&) = delete;
  ~PrimaryClosing();

  /// False if some passes are still out after `patience`.
  [[nodiscard]] static bool wait_for_passes(std::chrono::milliseconds patience);

 private:
  std::list<std::chrono::steady_clock::time_point>::iterator deadline_;
};

/// Whether the driver's exit handler has run, or there is no driver.
[[nodiscard]] bool has_driver_shut_down() noexcept;

}  // namespace moorage::gpu
