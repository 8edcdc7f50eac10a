#pragma once

#include <cuda.h>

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

/// Loads libcuda.so.1 on first use, or throws `Error`. It does not call `cuInit`.
[[nodiscard]] const Cuda& cuda();

}  // namespace moorage
