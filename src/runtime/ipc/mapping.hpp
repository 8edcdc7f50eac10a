#pragma once

#include "driver/gpu/device.hpp"
#include "runtime/ipc/lease.hpp"

namespace moorage::peers {

/// Another process's pages or plain allocation, mapped here for one GPU.
class Mapping {
 public:
  /// A plain ticket needs no `lease`.
  Mapping(const Ticket& ticket, const Lease* lease, int ordinal);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  /// No queued work may use the memory.
  ~Mapping() { unmap(); }

  [[nodiscard]] std::uint64_t base() const { return base_; }
  [[nodiscard]] std::uint64_t end() const { return base_ + ticket_.bytes; }
  [[nodiscard]] CUcontext context() const { return device_.context()->handle(); }
  [[nodiscard]] bool is_plain() const { return ticket_.is_plain(); }

  /// Waits for all the work that is queued on the GPU. False if a capture forbids that.
  [[nodiscard]] bool wait() const;

 private:
  void map_pages(const Lease& lease);
  void unmap() noexcept;

  Ticket ticket_;
  gpu::Device device_;
  std::uint64_t base_ = 0;
  std::vector<std::uint64_t> page_bytes_;  ///< Of those that are mapped, in order.
};

}  // namespace moorage::peers
