#pragma once

#include <cstdint>
#include <string>

#include "driver/cuda.hpp"

namespace moorage::pool {

/// A GPU and a reference to its primary context. Constructing one starts CUDA.
class Device {
 public:
  explicit Device(int ordinal);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  /// While it lives, this thread may call the driver for the pool: the context is current, calls
  /// cannot break another stream's capture, and the guard leaves them alone.
  class Scope {
   public:
    explicit Scope(const Device& device);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    bool was_marked_ = false;
    CUstreamCaptureMode capture_mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  };

  /// Only makes the context current, and only if it is not: cheap enough for every allocation.
  class Current {
   public:
    explicit Current(const Device& device);
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;
    ~Current();

   private:
    bool pushed_ = false;
  };

  /// Gives the context to a thread that has none, as cudaMalloc would: programs go on to call the
  /// driver, and without one cudaGetDevice is many times slower. Only GPU 0 does so, since that is
  /// the runtime's device in such a thread, and another's context would change it. Not in a Scope.
  void adopt_thread() const;

  [[nodiscard]] int ordinal() const { return ordinal_; }
  [[nodiscard]] CUcontext context() const { return context_; }
  [[nodiscard]] std::uint64_t total_bytes() const { return total_bytes_; }
  [[nodiscard]] CUmemLocation location() const;
  /// Needs a Scope.
  [[nodiscard]] std::uint64_t free_bytes() const;
  /// `fallback` if the driver does not know the attribute.
  [[nodiscard]] int attribute(CUdevice_attribute which, int fallback = 0) const;
  /// Without its "GPU-" or "MIG-" prefix.
  [[nodiscard]] std::string uuid() const;

 private:
  int ordinal_;
  CUdevice handle_ = 0;
  CUcontext context_ = nullptr;
  std::size_t total_bytes_ = 0;
};

/// True also when that cannot be told. Asking does no harm to a capture.
[[nodiscard]] bool may_be_capturing(CUstream stream);

}  // namespace moorage::pool
