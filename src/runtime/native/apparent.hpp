#pragma once

#include "memory/pool/pool.hpp"
#include "runtime/ipc/imports.hpp"

namespace moorage::native {

/// The allocation that a program is shown at an address in mapped pages, ours or another process's.
class Apparent {
 public:
  /// Nothing for any other memory, of which the driver's own answers are true.
  [[nodiscard]] static std::optional<Apparent> around(std::uint64_t address);

  /// False for a pool's free memory. The rest need it to be true.
  [[nodiscard]] bool exists() const { return region_ || import_; }
  [[nodiscard]] pool::Extent extent() const { return region_ ? region_->extent : import_->extent; }
  /// Nothing for an import.
  [[nodiscard]] const std::optional<pool::Region>& region() const { return region_; }
  /// Null for a stream-ordered block, which has a mempool instead.
  [[nodiscard]] CUcontext context() const;
  [[nodiscard]] CUmemoryPool mempool() const;
  [[nodiscard]] bool can_be_exported() const;

  /// For a caller that is about to give the memory to another device.
  void pin() const;
  [[nodiscard]] std::uint64_t buffer_id() const;

 private:
  std::optional<pool::Region> region_;
  std::optional<peers::Imported> import_;
};

}  // namespace moorage::native
