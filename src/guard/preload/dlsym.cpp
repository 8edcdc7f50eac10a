// dlsym, by which every CUDA runtime finds the driver's functions.
//
// What RTLD_NEXT and RTLD_DEFAULT mean depends on who calls, and the C library tells that from the
// return address. So the guard's dlsym is a few instructions that ask where to go and then jump
// there, with the caller's return address still in place.

#include <dlfcn.h>

#include "guard/entry_points.hpp"
#include "guard/loader.hpp"

namespace moorage::guard {
namespace {

/// The dlsym that would be called without the guard, which may be another preloaded library's.
Dlsym next_dlsym() {
  static constinit std::atomic<void*> cache{};
  return reinterpret_cast<Dlsym>(cached(cache, [] { return next_symbol("dlsym"); }));
}

void* guarded_dlsym(void* handle, const char* name) {
  void* found = next_dlsym()(handle, name);
  // A program that asks whether CUDA is loaded must not be misled by the guard's own symbols.
  if (found != nullptr && file_of(found) == file_of(reinterpret_cast<void*>(&guarded_dlsym))) {
    found = driver_symbol(name);
  }
  return guarded(name, found);
}

}  // namespace
}  // namespace moorage::guard

/// RTLD_NEXT is for libraries that wrap the driver as the guard does, and is left alone.
extern "C" [[gnu::used]] moorage::guard::Dlsym moorage_choose_dlsym(void* handle,
                                                                    const char* name) {
  using namespace moorage::guard;
  const bool matters = handle != RTLD_NEXT && is_guarded(name);
  return matters ? guarded_dlsym : next_dlsym();
}

#if defined(__x86_64__)
asm(R"(
  .pushsection .text
  .globl dlsym
  .type dlsym, @function
dlsym:
  .cfi_startproc
  endbr64
  push %rdi
  .cfi_adjust_cfa_offset 8
  push %rsi
  .cfi_adjust_cfa_offset 8
  push %rsi  # Aligns the stack.
  .cfi_adjust_cfa_offset 8
  call moorage_choose_dlsym
  pop %rsi
  .cfi_adjust_cfa_offset -8
  pop %rsi
  .cfi_adjust_cfa_offset -8
  pop %rdi
  .cfi_adjust_cfa_offset -8
  jmp *%rax
  .cfi_endproc
  .size dlsym, . - dlsym
  .popsection
)");
#elif defined(__aarch64__)
asm(R"(
  .pushsection .text
  .balign 4
  .globl dlsym
  .type dlsym, %function
dlsym:
  .cfi_startproc
  hint 34  // bti c
  stp x29, x30, [sp, #-32]!
  .cfi_def_cfa_offset 32
  .cfi_offset 29, -32
  .cfi_offset 30, -24
  stp x0, x1, [sp, #16]
  bl moorage_choose_dlsym
  mov x16, x0
  ldp x0, x1, [sp, #16]
  ldp x29, x30, [sp], #32
  .cfi_def_cfa_offset 0
  .cfi_restore 29
  .cfi_restore 30
  br x16
  .cfi_endproc
  .size dlsym, . - dlsym
  .popsection
)");
#else
#error "CUDA runs on x86-64 and AArch64 only"
#endif
