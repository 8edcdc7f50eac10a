#pragma once

#include <cstdint>
#include <map>

#include "pool/lane.hpp"

namespace moorage::pool {

struct Capture {
  std::uint64_t arena = 0;  ///< The number that its arena has or would have; zero for no capture.
  CUgraph graph = nullptr;
};

/// Needs a current context.
[[nodiscard]] Capture capture_on(CUstream stream);

/// The arenas of a pool, by number. Every call needs the pool's mutex.
class Arenas {
 public:
  [[nodiscard]] std::uint64_t open();
  /// Both throw `RequestError` unless the arena is open.
  void close(std::uint64_t arena);
  [[nodiscard]] const ArenaIsOpen& state(std::uint64_t arena) const;

  /// The arena of the graph that `stream` is being captured into, which closes when that graph
  /// and its instances are gone. Zero if there is no capture. Needs a Device::Scope.
  [[nodiscard]] std::uint64_t of_capture(CUstream stream);

 private:
  std::map<std::uint64_t, ArenaIsOpen> open_;
  std::uint64_t last_ = 0;
};

}  // namespace moorage::pool
