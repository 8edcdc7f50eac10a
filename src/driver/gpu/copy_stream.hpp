#pragma once

#include <cstdint>
#include <memory>

#include "driver/gpu/context.hpp"

namespace moorage::gpu {

/// A stream of our own, which neither waits for the program's streams nor holds them up. It lasts
/// as long as its context, and is made again after a reset. Every call needs a Device::Scope.
class CopyStream {
 public:
  explicit CopyStream(std::shared_ptr<Context> context) : context_{std::move(context)} {}

  /// Queues a copy between two mapped addresses.
  void copy(std::uint64_t to, std::uint64_t from, std::uint64_t bytes);
  /// Throws if any work in the context has failed. It does not wait.
  void check();
  [[nodiscard]] CUstream handle();

 private:
  std::shared_ptr<Context> context_;
  CUstream handle_ = nullptr;
  std::uint64_t resets_ = 0;
};

/// Whether the error is that of work which touched an address with no page behind it.
[[nodiscard]] bool is_bad_access(const CudaError& error);
/// Whether every later call in the context will fail too.
[[nodiscard]] bool is_lasting(const CudaError& error);

}  // namespace moorage::gpu
