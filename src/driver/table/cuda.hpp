#pragma once

#include <cuda.h>

#include <atomic>
#include <string_view>

#include "base/error.hpp"

namespace moorage {

/// The rows of entry_points.def that have a `loader`, looked up once. An optional one is null if
/// the driver lacks it. cuda.h turns some names into versioned ones, here and where they are used
/// alike.
struct Cuda {
  // NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a declarator.
#define MOORAGE_MEMBER_required(name) decltype(&::name) name = nullptr;
#define MOORAGE_MEMBER_optional MOORAGE_MEMBER_required
#define MOORAGE_MEMBER__(name)
#define ROW(symbol, since, variant, loader, ...) MOORAGE_MEMBER_##loader(symbol)
#include "driver/table/entry_points.def"
#undef ROW

  /// Throws `CudaError` unless `result` is success.
  void check(CUresult result, std::string_view operation) const {
    if (result != CUDA_SUCCESS) [[unlikely]] {
      fail(result, operation);
    }
  }
  [[noreturn]] void fail(CUresult result, std::string_view operation) const;
};

class CudaError : public Error {
 public:
  CudaError(CUresult result, const std::string& message) : Error{message}, result_{result} {}
  [[nodiscard]] CUresult result() const { return result_; }

 private:
  CUresult result_;
};

/// For `cuda` alone.
[[nodiscard]] const Cuda& load_cuda(std::atomic<const Cuda*>& table);

/// Loads libcuda.so.1 on first use, or throws `Error`. It does not call `cuInit`.
[[nodiscard]] inline const Cuda& cuda() {
  // A static's own lock would be held while the loader is asked. A library's constructor holds the
  // loader's lock, and may be waiting here.
  static constinit std::atomic<const Cuda*> table{nullptr};
  const Cuda* current = table.load(std::memory_order_acquire);
  return current != nullptr ? *current : load_cuda(table);
}

}  // namespace moorage
