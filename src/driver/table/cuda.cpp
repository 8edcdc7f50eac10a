#include "driver/table/cuda.hpp"

#include <fmt/core.h>

#include "base/shared_library.hpp"

namespace moorage {
namespace {

Cuda load() {
  const SharedLibrary library{"libcuda.so.1"};
  Cuda table;
#define MOORAGE_LOAD_required(text, name) library.require(text, table.name);
#define MOORAGE_LOAD_optional(text, name) library.find(text, table.name);
#define MOORAGE_LOAD__(text, name)
#define ROW(symbol, since, variant, loader, ...) MOORAGE_LOAD_##loader(#symbol, symbol)
#include "driver/table/entry_points.def"
#undef ROW
  return table;
}

}  // namespace

void Cuda::fail(CUresult result, std::string_view operation) const {
  const char* name = nullptr;
  if (cuGetErrorName(result, &name) != CUDA_SUCCESS) name = "unknown error";
  throw CudaError{result,
                  fmt::format("{} failed: {} ({})", operation, name, static_cast<int>(result))};
}

const Cuda& cuda() {
  static const Cuda table = load();
  return table;
}

}  // namespace moorage
