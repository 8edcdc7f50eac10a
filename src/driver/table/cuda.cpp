#include "driver/table/cuda.hpp"

#include <fmt/core.h>

#include <memory>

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

const Cuda& load_cuda(std::atomic<const Cuda*>& table) {
  auto fresh = std::make_unique<const Cuda>(load());
  const Cuda* first = nullptr;
  return table.compare_exchange_strong(first, fresh.get()) ? *fresh.release() : *first;
}

void Cuda::fail(CUresult result, std::string_view operation) const {
  const char* name = nullptr;
  if (cuGetErrorName(result, &name) != CUDA_SUCCESS) name = "unknown error";
  throw CudaError{result,
                  fmt::format("{} failed: {} ({})", operation, name, static_cast<int>(result))};
}

}  // namespace moorage
