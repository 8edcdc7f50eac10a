#pragma once

#include <cuda.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

namespace moorage::bench {

/// One allocator under test. Each family is linked into a program of its own, so that none can
/// disturb another, and all are driven by the same code.
class Contender {
 public:
  virtual ~Contender() = default;
  /// Null if there is no memory.
  virtual void* allocate(std::size_t bytes, CUstream stream) = 0;
  virtual void free(void* pointer, std::size_t bytes, CUstream stream) = 0;
  /// The stream will outlive the allocator.
  virtual void introduce(CUstream /*stream*/) {}
  /// Times that memory was mapped or unmapped, if the allocator tells.
  virtual std::optional<std::uint64_t> mapping_calls() { return std::nullopt; }
};

/// A new, empty allocator that may hold `limit` bytes. Device 0's primary context is current.
[[nodiscard]] std::unique_ptr<Contender> make_contender(std::string_view variant,
                                                        std::uint64_t limit);

}  // namespace moorage::bench
