#pragma once

#include <memory>

#include "driver/gpu/fences.hpp"
#include "driver/gpu/stream.hpp"

namespace moorage::pool {

/// A point in one stream's work, which comes after all that was queued there in `epoch` or before.
/// It does for stream-ordered frees what a fence does for others, but it waits for no other stream
/// and ruins no other stream's capture. An empty one is never passed.
struct StreamMark {
  Epoch epoch = Epoch::none;
  std::shared_ptr<gpu::Event> event;
  /// In place of an event: the mark is passed whenever this context's legacy stream is idle.
  std::shared_ptr<gpu::Context> idle_context;
  /// It was not made at the frees that it covers, so later work may lie before it.
  bool is_late = false;

  /// Empty if the driver fails. The stream must exist, and no capture of it may be under way or
  /// begin. A default stream is the caller's, so mark those outside a Device::Scope.
  [[nodiscard]] static StreamMark at_end_of(const gpu::Device& device, gpu::Stream stream);

  /// For the legacy stream, where an event would make each blocking stream wait for the others.
  [[nodiscard]] static StreamMark when_legacy_is_idle(const gpu::Device& device);

  /// False also if the driver fails. Needs a `Relaxed`.
  [[nodiscard]] bool is_passed() const;

  explicit operator bool() const { return event || idle_context; }
};

}  // namespace moorage::pool
