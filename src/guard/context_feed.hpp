#pragma once

#include <cuda.h>

#include <atomic>

#include "driver/link/guard_link.hpp"

// Tells the pool of the program's own contexts and of its stream captures. The pool may be loaded
// after they began, so the guard keeps a list of both. Nothing is told in a child that was forked
// after CUDA started.

namespace moorage::guard {

/// As `GuardLink::listen`.
void listen(const ContextListener* listener) noexcept;

void feed_opened(CUcontext context, CUdevice device, bool is_green) noexcept;
/// -1 unless it is a green context.
[[nodiscard]] CUdevice device_if_green(CUcontext context) noexcept;
/// Adds `change` to a created context's count of users, which begins at one, and gives the sum.
/// Zero for any other context.
int count_users(CUcontext context, int change) noexcept;
/// Call the second, with the result of the first, once the driver has answered.
[[nodiscard]] const ContextListener* feed_closing(CUcontext context) noexcept;
void feed_closed(const ContextListener* told, CUcontext context, bool is_gone) noexcept;

inline constinit std::atomic<bool> is_any_capture_open{false};

/// Before the driver is asked to begin it.
void feed_capture_begins(CUstream stream) noexcept;
[[nodiscard]] bool is_listed_as_capturing(CUstream stream) noexcept;
/// Does nothing unless a capture began on that stream.
void feed_capture_ended(CUstream stream) noexcept;

void feed_stream_closing(CUstream stream) noexcept;
void feed_primary_reset(CUdevice device) noexcept;

/// The program has a way to make contexts or captures that the guard cannot follow.
void feed_blindness() noexcept;

}  // namespace moorage::guard
