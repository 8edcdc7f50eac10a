#include "driver/table/nvml.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <string>

#include "base/error.hpp"
#include "base/mutex.hpp"
#include "base/shared_library.hpp"

// Two steps, so that nvml.h's renaming happens before the name becomes a string.
#define MOORAGE_QUOTE(name) #name
#define MOORAGE_SYMBOL(name) MOORAGE_QUOTE(name)

namespace moorage {
namespace {

SharedLibrary open_library() {
  try {
    return SharedLibrary{"libnvidia-ml.so.1"};
  } catch (const Error&) {
    constexpr const char* kOnWsl = "/usr/lib/wsl/lib/libnvidia-ml.so.1";
    if (access(kOnWsl, R_OK) != 0) throw;
    return SharedLibrary{kOnWsl};
  }
}

template <typename... Arguments>
void find_or_stub(const SharedLibrary& library, const char* symbol,
                  nvmlReturn_t (*&function)(Arguments...)) {
  library.find(symbol, function);
  if (function == nullptr) function = [](Arguments...) { return NVML_ERROR_FUNCTION_NOT_FOUND; };
}

/// Under --gpu-size the guard stands in for this query, but moorage must see the real card.
void bypass_guard(decltype(&::nvmlDeviceGetMemoryInfo)& query) {
  using Unwrap = void* (*)(void*);
  if (const auto real = reinterpret_cast<Unwrap>(dlsym(RTLD_DEFAULT, "moorage_real_query"))) {
    query = reinterpret_cast<decltype(&::nvmlDeviceGetMemoryInfo)>(
        real(reinterpret_cast<void*>(query)));
  }
  dlerror();
}

Nvml load() {
  const SharedLibrary library = open_library();
  Nvml table;
#define MOORAGE_REQUIRE(name) library.require(MOORAGE_SYMBOL(name), table.name);
#define MOORAGE_FIND(name) find_or_stub(library, MOORAGE_SYMBOL(name), table.name);
  MOORAGE_NVML_REQUIRED(MOORAGE_REQUIRE)
  MOORAGE_NVML_OPTIONAL(MOORAGE_FIND)
#undef MOORAGE_FIND
#undef MOORAGE_REQUIRE
  bypass_guard(table.nvmlDeviceGetMemoryInfo);
  return table;
}

}  // namespace

const Nvml& nvml() {
  static const Nvml table = load();
  static Mutex<Rank::leaf> mutex;
  static pid_t initialised_in = 0;  // A forked child must initialise again.
  const std::scoped_lock lock{mutex};
  if (initialised_in != getpid()) {
    if (const nvmlReturn_t result = table.nvmlInit(); result != NVML_SUCCESS) {
      throw Error{std::string{"NVML did not start: "} + table.nvmlErrorString(result)};
    }
    initialised_in = getpid();
  }
  return table;
}

}  // namespace moorage
