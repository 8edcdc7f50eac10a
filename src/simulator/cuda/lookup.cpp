// cuGetProcAddress: entry points by name, CUDA version and default-stream mode.

#include <algorithm>
#include <type_traits>

#include "driver/table/entry_points.hpp"
#include "simulator/cuda/api.hpp"

// The first version's symbol, which cuda.h renames.
extern "C" [[gnu::visibility("default")]] CUresult first_get_proc_address(
    const char* name, void** function, int version, cuuint64_t flags) __asm__("cuGetProcAddress");

namespace moorage::simulated {
namespace {

struct Definition {
  void* function = nullptr;
  void* per_thread_function = nullptr;
};

template <typename Argument>
Argument default_to_thread(Argument argument) {
  if constexpr (std::is_same_v<Argument, CUstream>) {
    if (argument == nullptr) return CU_STREAM_PER_THREAD;
  }
  return argument;
}

/// The variant of `Function` in which a null stream is the thread's own.
template <auto Function, typename... Arguments>
void* per_thread_variant(CUresult (*)(Arguments...)) {
  if constexpr ((std::is_same_v<Arguments, CUstream> || ...)) {
    return reinterpret_cast<void*>(
        +[](Arguments... arguments) { return Function(default_to_thread(arguments)...); });
  } else {
    return reinterpret_cast<void*>(Function);
  }
}

/// Differs from `Function` where its stream is not an argument.
template <auto Function>
constexpr auto kPerThread = Function;
template <>
constexpr auto kPerThread<&cuMemcpyDtoH> = &cuMemcpyDtoH_v2_ptds;
template <>
constexpr auto kPerThread<&cuMemcpyHtoD> = &cuMemcpyHtoD_v2_ptds;
template <>
constexpr auto kPerThread<&cuLaunchKernelEx> = &cuLaunchKernelEx_ptsz;

template <auto Function>
Definition define() {
  return {reinterpret_cast<void*>(Function), per_thread_variant<kPerThread<Function>>(Function)};
}

/// Null unless the row is simulated. cuda.h gives the row of a first version the newest function.
Definition definition_of(const EntryPoint& row) {
  if (row.symbol == "cuGetProcAddress") return define<&first_get_proc_address>();
  static constexpr Definition (*kDefinitions[])(){
#define MOORAGE_DEFINITION_simulated(name) define<&(name)>,
#define MOORAGE_DEFINITION__(name) nullptr,
#define ROW(symbol, since, variant, loader, simulator, ...) MOORAGE_DEFINITION_##simulator(symbol)
#include "driver/table/entry_points.def"
#undef ROW
  };
  const auto definition = kDefinitions[index_of(row)];
  return definition != nullptr ? definition() : Definition{};
}

/// What a look-up gives for a function that drivers have and the simulator lacks.
CUresult not_simulated() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

bool implements(std::string_view function) {
  return std::ranges::any_of(versions_of(function), [](const EntryPoint& row) {
    return definition_of(row).function != nullptr;
  });
}

}  // namespace moorage::simulated

using namespace moorage::simulated;

CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* status) {
  if (name == nullptr || function == nullptr || version > kDriverVersion ||
      flags > CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  *function = nullptr;
  auto outcome = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  const auto rows = moorage::versions_of(name);
  const bool lacks_variant = flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM &&
                             version < moorage::kFirstCudaWithVariants && !rows.empty() &&
                             !rows.back().variant.empty();
  for (const moorage::EntryPoint& row : rows) {
    if (row.since > version || lacks_variant) {
      if (*function == nullptr) outcome = CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
      break;
    }
    outcome = CU_GET_PROC_ADDRESS_SUCCESS;
    if (const Definition definition = definition_of(row); definition.function != nullptr) {
      *function = flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM
                      ? definition.per_thread_function
                      : definition.function;
    } else if (*function == nullptr) {
      *function = reinterpret_cast<void*>(&not_simulated);
    }
  }
  if (status != nullptr) *status = outcome;
  return CUDA_SUCCESS;
}

CUresult first_get_proc_address(const char* name, void** function, int version, cuuint64_t flags) {
  const CUresult result = cuGetProcAddress(name, function, version, flags, nullptr);
  return result == CUDA_SUCCESS && *function == nullptr ? CUDA_ERROR_NOT_FOUND : result;
}
