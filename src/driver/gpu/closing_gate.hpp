#pragma once

#include <chrono>

#include "driver/gpu/other_contexts.hpp"

// The pool works in a GPU's primary context, whichever context the program calls from. So a thread
// in a context of the program's own must stay out of the pool while another thread closes the
// primary one. A thread in the primary context needs no such care: it has a reference to that.

namespace moorage::gpu {

/// Waits while a primary context is closing, and then delays the next closing. Take it before any
/// lock. Passes nest, and cost nothing in a program that has only primary contexts.
class PrimaryPass {
 public:
  PrimaryPass() : is_taken_{OtherContexts::exist()} {
    if (is_taken_) [[unlikely]]
      take();
  }
  PrimaryPass(const PrimaryPass&) = delete;
  PrimaryPass& operator=(const PrimaryPass&) = delete;
  ~PrimaryPass() {
    if (is_taken_) [[unlikely]]
      give_up();
  }

 private:
  static void take();
  static void give_up();

  bool is_taken_;
};

/// Holds back new passes until `primary_has_settled`, or for `longest` if that never comes. False
/// if some were still out after `patience`.
bool primary_may_close(int ordinal, std::chrono::milliseconds patience,
                       std::chrono::milliseconds longest);
void primary_has_settled(int ordinal);

}  // namespace moorage::gpu
