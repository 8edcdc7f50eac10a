#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "driver/gpu/context.hpp"

namespace moorage::gpu {

/// A stream of our own, which neither waits for the program's streams nor holds them up. Every call
/// needs a Device::Scope, and uses a stream that lasts as long as that Scope's context.
class CopyStream {
 public:
  /// Queues a copy between two mapped addresses.
  void copy(std::uint64_t to, std::uint64_t from, std::uint64_t bytes);
  /// Throws if any work in the context has failed. It does not wait.
  void check();
  [[nodiscard]] CUstream handle();

 private:
  struct Made {
    std::weak_ptr<Context> context;
    std::uint64_t life = 0;
    CUstream handle = nullptr;
  };
  std::vector<Made> made_;
};

/// Whether the error is that of work which touched an address with no page behind it.
[[nodiscard]] bool is_bad_access(const CudaError& error);
/// Whether every later call in the context will fail too.
[[nodiscard]] bool is_lasting(const CudaError& error);

}  // namespace moorage::gpu
