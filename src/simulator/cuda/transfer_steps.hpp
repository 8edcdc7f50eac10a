#pragma once

#include <variant>

#include "simulator/cuda/driver.hpp"

// Copies and sets as steps, for streams and graphs alike. Sizes and pitches are in bytes.
namespace moorage::simulated {

/// What one end of a copy may be.
enum class Side { device, any };

enum class Memory { host, allocated, ordered, device_pages, host_pages, mixed_pages };

struct CopyEnd {
  std::uint64_t address = 0;  ///< Of the first byte that is copied.
  Side side = Side::device;
  std::uint64_t pitch = 0;
  std::uint64_t layer_pitch = 0;
  /// Between GPUs, each end is reached as its own context would. Null is the stream's.
  CUcontext context = nullptr;
  Memory memory = Memory::host;  ///< In a step: what lay there when the step was made.
};

struct Copy {
  CopyEnd target;
  CopyEnd source;
  std::uint64_t width = 0;
  std::uint64_t height = 1;
  std::uint64_t depth = 1;

  [[nodiscard]] bool is_empty() const { return width == 0 || height == 0 || depth == 0; }
};

struct Transfer : std::variant<Copy, CUDA_MEMSET_NODE_PARAMS> {
  using variant::variant;
};

/// Refuses arrays, which are not simulated.
[[nodiscard]] Copy copy_of(const CUDA_MEMCPY3D& copy);

/// Refuses memory that `context` cannot use. With `stages`, the step takes a pageable source's
/// bytes now.
[[nodiscard]] Step step_of(Driver& state, const Context& context, const Copy& copy,
                           bool stages = false);
/// The same, unless the set `is_captured`: then the driver refuses its graph instead.
[[nodiscard]] Step step_of(Driver& state, const Context& context,
                           const CUDA_MEMSET_NODE_PARAMS& set, bool is_captured = false);

[[nodiscard]] inline bool is_pageable(Driver& state, const CopyEnd& end) {
  return end.side != Side::device && state.is_unknown(end.address);
}

}  // namespace moorage::simulated
