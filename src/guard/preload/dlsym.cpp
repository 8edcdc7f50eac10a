// dlsym, by which every CUDA runtime finds the driver's functions, and dlvsym, by which NCCL and
// its like find those of the network's library.
//
// What RTLD_NEXT and RTLD_DEFAULT mean depends on who calls, and the C library tells that from the
// return address. So the guard's dlsym is a few instructions that ask where to go and then jump
// there, with the caller's return address still in place.

#include <dlfcn.h>

#include <algorithm>

#include "driver/table/entry_points.hpp"
#include "guard/entry_points.hpp"
#include "guard/gpu_size.hpp"
#include "guard/lifetime.hpp"
#include "guard/loader.hpp"
#include "guard/other_devices.hpp"
#include "guard/preload/rebinding.hpp"
#include "guard/scopes.hpp"

namespace moorage::guard {
namespace {

/// The dlsym that would be called without the guard, which may be another preloaded library's.
Dlsym next_dlsym() {
  static constinit std::atomic<void*> cache{};
  return reinterpret_cast<Dlsym>(cached(cache, [] { return next_symbol("dlsym"); }));
}

using Dlvsym = void* (*)(void* handle, const char* name, const char* version);

Dlvsym next_dlvsym() {
  static constinit std::atomic<void*> cache{};
  return reinterpret_cast<Dlvsym>(cached(cache, [] { return next_symbol("dlvsym"); }));
}

/// Nothing if host memory runs out.
template <typename Question>
auto ask_scopes(Question question) {
  decltype(Scopes::with(question)) answer{};
  quietly([&] { answer = Scopes::with(question); });
  return answer;
}

void* guarded_if_drivers(const char* name, void* found) {
  return leads_to_driver(found) ? guarded(name, found) : found;
}

void* find_after_guard(void* /*handle*/, const char* name, const void* /*caller*/) {
  return guarded_if_drivers(name, next_symbol(name));
}

bool is_in_guard(const void* symbol) {
  return symbol != nullptr && file_of(symbol) == file_of(reinterpret_cast<void*>(&is_in_guard));
}

void* find_in_library(void* handle, const char* name, const void* caller) {
  void* found = next_dlsym()(handle, name);
  // The guard's own default scope begins with the guard, and not with the program.
  if (handle == RTLD_DEFAULT && is_in_guard(found)) {
    found = libc_dlsym()(dlopen(nullptr, RTLD_LAZY), name);
  }
  // Its symbols must not pass for a driver's, nor hide the program's.
  if (is_in_guard(found)) return find_after_guard(handle, name, caller);
  return guarded_if_drivers(name, found);
}

void* find_by_default(void* handle, const char* name, const void* caller) {
  if (void* found = find_in_library(handle, name, caller)) return found;
  void* const found =
      ask_scopes([&](const Scopes& scopes) { return scopes.definition_for(caller, name); });
  if (found != nullptr) dlerror();
  return guarded_if_drivers(name, found);
}

void* find_in_driver(void* /*handle*/, const char* name, const void* /*caller*/) {
  return guarded(name, ask_scopes([&](const Scopes& all) { return all.drivers_definition(name); }));
}

/// `found` is the loader's answer to the guard. `version` may be null.
void* guarded_registration(void* found, void* handle, const char* name, const char* version,
                           const void* caller) {
  if (is_in_guard(found)) found = next_symbol(name);
  if (found == nullptr && handle == RTLD_DEFAULT) {
    found = ask_scopes(
        [&](const Scopes& scopes) { return scopes.definition_for(caller, name, version); });
    if (found != nullptr) dlerror();
  }
  return found != nullptr ? around_registration(name, found) : nullptr;
}

void* find_registration(void* handle, const char* name, const void* caller) {
  return guarded_registration(next_dlsym()(handle, name), handle, name, nullptr, caller);
}

void* find_next_registration(void* handle, const char* name, const void* caller) {
  return guarded_registration(next_symbol(name), handle, name, nullptr, caller);
}

void* find_registration_by_version(void* handle, const char* name, const char* version) {
  return guarded_registration(next_dlvsym()(handle, name, version), handle, name, version,
                              __builtin_return_address(0));
}

void* find_sized_query(void* handle, const char* name, const void* caller) {
  void* found = next_dlsym()(handle, name);
  void* const answer = ask_scopes([&](const Scopes& scopes) {
    if (found == nullptr && handle == RTLD_DEFAULT) found = scopes.definition_for(caller, name);
    return around_query(scopes, name, found);
  });
  if (found != nullptr) dlerror();
  return answer != nullptr ? answer : found;
}

/// As dlsym, with the caller's address as well.
using Finder = void* (*)(void* handle, const char* name, const void* caller);

/// For RTLD_NEXT. Null leaves it to the loader.
Finder finder_of_next(const Scopes& scopes, const char* name, const void* caller) {
  const LoadedFile* file = scopes.file_with(caller);
  if (file == nullptr) return nullptr;
  if (file < &scopes.guard()) {
    const bool matters = is_guarded(name) || scopes.drivers_definition(name) != nullptr;
    const bool is_nearer = scopes.definition_before_guard(file + 1, name) != nullptr;
    return matters && !is_nearer ? find_after_guard : nullptr;
  }
  // The calls of these are on their way from the guard already.
  if (file->is_driver() || scopes.is_interposer(*file)) return nullptr;
  const auto scope = scopes.local_scope(*file);
  const auto has_it = [&](const LoadedFile* each) {
    return each != file && each->definition(name) != nullptr;
  };
  const auto next = std::find_if(std::ranges::find(scope, file), scope.end(), has_it);
  return next != scope.end() && (*next)->is_driver() ? find_in_driver : nullptr;
}

Finder finder_of(void* handle, const char* name, const void* caller) {
  if (handle != RTLD_NEXT && handle != RTLD_DEFAULT) rebind_unannounced_files();
  if (is_registration(name)) {
    if (handle != RTLD_NEXT) return find_registration;
    const auto would_find_guard = [&](const Scopes& scopes) {
      const LoadedFile* file = scopes.file_with(caller);
      return file != nullptr && file < &scopes.guard() &&
             scopes.definition_before_guard(file + 1, name) == nullptr;
    };
    return ask_scopes(would_find_guard) ? find_next_registration : nullptr;
  }
  if (handle != RTLD_NEXT && is_sized_query(name)) return find_sized_query;
  if (starts_engine(name) && next_dlsym()(handle, name) != nullptr) note_engine_entry(name);
  if (!is_named_like_driver(name) || is_harmless(name)) return nullptr;
  if (handle == RTLD_NEXT) {
    return ask_scopes([&](const Scopes& scopes) { return finder_of_next(scopes, name, caller); });
  }
  if (handle != RTLD_DEFAULT) return find_in_library;
  const auto is_drivers = [&](const Scopes& all) {
    return all.drivers_definition(name) != nullptr;
  };
  return is_guarded(name) || ask_scopes(is_drivers) ? find_by_default : nullptr;
}

}  // namespace
}  // namespace moorage::guard

/// Gives a `Finder`, or a dlsym, which ignores the third argument.
extern "C" [[gnu::used]] void* moorage_choose_dlsym(void* handle, const char* name,
                                                    const void* caller) {
  using namespace moorage::guard;
  const Finder finder = finder_of(handle, name, caller);
  return finder != nullptr ? reinterpret_cast<void*>(finder)
                           : reinterpret_cast<void*>(next_dlsym());
}

extern "C" [[gnu::used]] moorage::guard::Dlvsym moorage_choose_dlvsym(void* handle,
                                                                      const char* name) {
  using namespace moorage::guard;
  const bool matters = handle != RTLD_NEXT && is_registration(name);
  return matters ? find_registration_by_version : next_dlvsym();
}

#if defined(__x86_64__)
asm(R"(
  .macro moorage_lookup name
  .pushsection .text
  .globl \name
  .type \name, @function
\name:
  .cfi_startproc
  endbr64
  .ifc \name,dlsym
  mov (%rsp), %rdx
  .endif
  push %rdi
  .cfi_adjust_cfa_offset 8
  push %rsi
  .cfi_adjust_cfa_offset 8
  push %rdx
  .cfi_adjust_cfa_offset 8
  call moorage_choose_\name
  pop %rdx
  .cfi_adjust_cfa_offset -8
  pop %rsi
  .cfi_adjust_cfa_offset -8
  pop %rdi
  .cfi_adjust_cfa_offset -8
  jmp *%rax
  .cfi_endproc
  .size \name, . - \name
  .popsection
  .endm
  moorage_lookup dlsym
  moorage_lookup dlvsym
)");
#elif defined(__aarch64__)
asm(R"(
  .macro moorage_lookup name
  .pushsection .text
  .balign 4
  .globl \name
  .type \name, %function
\name:
  .cfi_startproc
  hint 34  // bti c
  .ifc \name,dlsym
  mov x2, x30
  .endif
  stp x29, x30, [sp, #-48]!
  .cfi_def_cfa_offset 48
  .cfi_offset 29, -48
  .cfi_offset 30, -40
  stp x0, x1, [sp, #16]
  str x2, [sp, #32]
  bl moorage_choose_\name
  mov x16, x0
  ldp x0, x1, [sp, #16]
  ldr x2, [sp, #32]
  ldp x29, x30, [sp], #48
  .cfi_def_cfa_offset 0
  .cfi_restore 29
  .cfi_restore 30
  br x16
  .cfi_endproc
  .size \name, . - \name
  .popsection
  .endm
  moorage_lookup dlsym
  moorage_lookup dlvsym
)");
#else
#error "CUDA runs on x86-64 and AArch64 only"
#endif
