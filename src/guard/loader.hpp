#pragma once

#include <atomic>
#include <string_view>

// Questions to the dynamic loader.
//
// Nothing in the guard may hold a lock while it asks one: a thread that is loading a library holds
// the loader's lock, and that library's constructor may call CUDA. A function-local static holds a
// lock while it is made, so answers are kept in atomics and two threads may both look them up.

namespace moorage::guard {

using Dlsym = void* (*)(void* handle, const char* name);

/// The value in `cache`, which `look_up` fills until it finds one.
template <typename Value, typename LookUp>
Value* cached(std::atomic<Value*>& cache, LookUp look_up) {
  Value* value = cache.load(std::memory_order_acquire);
  if (value == nullptr) {
    value = look_up();
    cache.store(value, std::memory_order_release);
  }
  return value;
}

/// The C library's dlsym, past every preloaded one.
[[nodiscard]] Dlsym libc_dlsym() noexcept;
/// The definition that the guard's own hides, or null.
[[nodiscard]] void* next_symbol(const char* name) noexcept;
/// The function of an interposer or of the driver, even one that was opened privately. It is never
/// the program's own, and it loads nothing.
[[nodiscard]] void* driver_symbol(const char* name) noexcept;
/// A symbol of the program or of a global library, or null. It leaves no `dlerror`.
[[nodiscard]] void* global_symbol(const char* name) noexcept;

/// From now on no `dlclose` unloads that file. False if `path` is null, or is not loaded.
bool keep_loaded(const char* path) noexcept;

/// The path of the loaded driver, or null.
[[nodiscard]] const char* loaded_driver() noexcept;
/// The path of the file that holds this code; "" if there is none. It takes no lock that a
/// library's constructor runs under.
[[nodiscard]] std::string_view file_of(const void* code) noexcept;
[[nodiscard]] inline std::string_view file_name(std::string_view path) {
  return path.substr(path.rfind('/') + 1);
}

}  // namespace moorage::guard
