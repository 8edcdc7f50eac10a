#include "driver/table/cuda.hpp"

#include <fmt/core.h>

#include <atomic>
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

[[gnu::noinline]] const Cuda& load_into(std::atomic<const Cuda*>& table) {
  auto fresh = std::make_unique<const Cuda>(load());
  const Cuda* first = nullptr;
  return table.compare_exchange_strong(first, fresh.get()) ? *fresh.release() : *first;
}

}  // namespace

void Cuda::fail(CUresult result, std::string_view operation) const {
  const char* name = nullptr;
  if (cuGetErrorName(result, &name) != CUDA_SUCCESS) name = "unknown error";
  throw CudaError{result,
                  fmt::format("{} failed: {} ({})", operation, name, static_cast<int>(result))};
}

const Cuda& cuda() {
  // A static's own lock would be held while the loader is asked. A library's constructor holds the
  // loader's lock, and may be waiting here.
  static constinit std::atomic<const Cuda*> table{nullptr};
  const Cuda* current = table.load(std::memory_order_acquire);
  return current != nullptr ? *current : load_into(table);
}

}  // namespace moorage
