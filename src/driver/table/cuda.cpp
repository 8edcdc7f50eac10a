#include "driver/table/cuda.hpp"

#include <fmt/core.h>

#include "base/shared_library.hpp"

// Two steps, so that cuda.h's renaming happens before the name becomes a string.
#define MOORAGE_QUOTE(name) #name
#define MOORAGE_SYMBOL(name) MOORAGE_QUOTE(name)

namespace moorage {
namespace {

Cuda load() {
  const SharedLibrary library{"libcuda.so.1"};
  Cuda table;
#define MOORAGE_REQUIRE(name) library.require(MOORAGE_SYMBOL(name), table.name);
  MOORAGE_CUDA_FUNCTIONS(MOORAGE_REQUIRE)
#undef MOORAGE_REQUIRE
  library.find(MOORAGE_SYMBOL(cuMemAdvise), table.cuMemAdvise);
  library.find(MOORAGE_SYMBOL(cuMemPrefetchAsync), table.cuMemPrefetchAsync);
  library.find(MOORAGE_SYMBOL(cuStreamGetCaptureInfo), table.cuStreamGetCaptureInfo);
  library.find(MOORAGE_SYMBOL(cuCtxRecordEvent), table.cuCtxRecordEvent);
  library.find(MOORAGE_SYMBOL(cuCtxSetFlags), table.cuCtxSetFlags);
  library.find(MOORAGE_SYMBOL(cuFuncGetParamInfo), table.cuFuncGetParamInfo);
  library.find(MOORAGE_SYMBOL(cuKernelGetParamInfo), table.cuKernelGetParamInfo);
  library.find(MOORAGE_SYMBOL(cuMemcpyAsync), table.cuMemcpyAsync);
  library.find("cuEventElapsedTime", table.event_elapsed_time);
  library.find(MOORAGE_SYMBOL(cuMemcpy), table.cuMemcpy);
  library.find(MOORAGE_SYMBOL(cuMemHostRegister), table.cuMemHostRegister);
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
