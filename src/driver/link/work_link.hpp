#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>

#include "driver/link/guard_link.hpp"

namespace moorage {

/// One call of the program that may queue work on device memory. It and all that it points to live
/// until the call returns.
struct Work {
  enum class Kind : std::uint8_t {
    kernel,
    transfer,  ///< A copy, a memset, or a stream's wait for or write of a value.
    graph,
    unknown,  ///< It may use any memory.
  };
  /// Addresses that a transfer uses. They may be the host's.
  struct Span {
    std::uint64_t address = 0;
    std::uint64_t bytes = 0;
  };

  Kind kind = Kind::unknown;
  /// Null is always the legacy stream. A call without one has the default stream of its variant.
  CUstream stream = nullptr;
  bool is_stream_known = true;  ///< If not, the work may be on any.

  // A kernel's, as the program gave them. The function may be a CUkernel.
  CUfunction function = nullptr;
  void** parameters = nullptr;
  void** extra = nullptr;
  std::uint64_t grid_blocks = 0;

  // A transfer's.
  const Span* spans = nullptr;
  std::size_t span_count = 0;
  /// The source of a one-dimensional copy to the device, if it is or may be host memory.
  Span source;
  bool is_source_on_host = false;  ///< If not, only the driver can tell.

  CUgraphExec graph = nullptr;
};

/// What the guard shows the pool of the program's work, on the program's own thread. It never shows
/// the calls of a pool, nor those of a forked child.
struct WorkListener {
  /// With `Watch::all`, before the driver is asked. The call is held until this returns, and then
  /// `after` follows on the same thread. A retry for lack of memory lies between the two.
  void (*before)(const Work* work) noexcept;
  void (*after)(CUresult result) noexcept;
  /// With `Watch::addresses`, before the driver is asked: a transfer that has a `source`, or any
  /// work while the process captures a graph.
  void (*glimpsed)(const Work* work) noexcept;
  /// With either: the driver has made `executable` from `graph`, or updated it to match.
  void (*instantiated)(CUgraphExec executable, CUgraph graph) noexcept;
  /// With either: the driver will keep this address where no launch shows it, as in a texture.
  void (*kept)(std::uint64_t address) noexcept;
};

enum class Watch : std::uint8_t { nothing, addresses, all };

}  // namespace moorage
