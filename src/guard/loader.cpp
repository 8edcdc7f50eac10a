#include "guard/loader.hpp"

#include <dlfcn.h>
#include <link.h>

#include <cerrno>
#include <cstdint>
#include <span>

#include "guard/first_lookup.hpp"
#include "guard/scopes.hpp"

namespace moorage::guard {
namespace {

/// The path of the first loaded file that `matches`, or null.
template <typename Matches>
const char* find_loaded(Matches matches) {
  struct Search {
    Matches& matches;
    const char* found;
  } search{matches, nullptr};
  const auto visit = [](dl_phdr_info* file, std::size_t, void* data) {
    Search& state = *static_cast<Search*>(data);
    if (state.matches(*file)) state.found = file->dlpi_name;
    return state.found != nullptr ? 1 : 0;
  };
  dl_iterate_phdr(visit, &search);
  return search.found;
}

}  // namespace

Dlsym libc_dlsym() noexcept {
  static constinit std::atomic<void*> cache{};
  return reinterpret_cast<Dlsym>(cached(cache, find_libc_dlsym));
}

void* next_symbol(const char* name) noexcept {
  // RTLD_NEXT goes by the return address, so this must not become a jump.
  void* volatile found = libc_dlsym()(RTLD_NEXT, name);
  return found;
}

void* driver_symbol(const char* name) noexcept {
  if (void* found = next_symbol(name); leads_to_driver(found)) return found;
  const char* path = loaded_driver();
  // Never closed: the caller keeps the address.
  void* driver = path != nullptr ? dlopen(path, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  return driver != nullptr ? libc_dlsym()(driver, name) : nullptr;
}

void* global_symbol(const char* name) noexcept {
  void* found = libc_dlsym()(RTLD_DEFAULT, name);
  if (found == nullptr) dlerror();
  return found;
}

const char* loaded_driver() noexcept {
  return find_loaded(
      [](const dl_phdr_info& file) { return file_name(file.dlpi_name).starts_with("libcuda.so"); });
}

std::string_view file_of(const void* code) noexcept {
  const auto address = reinterpret_cast<std::uintptr_t>(code);
  const char* path = find_loaded([&](const dl_phdr_info& file) {
    for (const auto& segment : std::span{file.dlpi_phdr, file.dlpi_phnum}) {
      const std::uintptr_t start = file.dlpi_addr + segment.p_vaddr;
      if (segment.p_type == PT_LOAD && address - start < segment.p_memsz) return true;
    }
    return false;
  });
  if (path == nullptr) return "";
  return *path != '\0' ? path : program_invocation_name;
}

}  // namespace moorage::guard
