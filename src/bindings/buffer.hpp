#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <vector>

#include "moorage/moorage.h"

namespace moorage {

/// Raises the Python exception that suits `status`, with the pool's message.
void check_status(moorage_status status);

[[nodiscard]] moorage_client* client_of(const char* library, int device);

/// A block of the pool, owned by a Python object. Every call needs the GIL.
class Buffer {
 public:
  /// `stream_owner`, if any, is an object that keeps `stream` in existence.
  Buffer(moorage_client* client, std::size_t bytes, moorage_stream stream,
         nanobind::object stream_owner = {});
  Buffer(Buffer&& other) noexcept;
  Buffer& operator=(Buffer&&) = delete;
  ~Buffer() { free(); }

  void free() noexcept;
  void record_stream(std::uintptr_t stream, nanobind::object stream_owner);

  [[nodiscard]] std::uintptr_t address() const {
    return reinterpret_cast<std::uintptr_t>(pointer_);
  }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  [[nodiscard]] moorage_stream stream() const { return stream_; }

 private:
  void* pointer_ = nullptr;
  std::size_t bytes_;
  moorage_stream stream_;
  nanobind::object stream_owner_;
  std::vector<nanobind::object> other_stream_owners_;
};

}  // namespace moorage
