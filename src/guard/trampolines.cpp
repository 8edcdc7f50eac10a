#include "guard/trampolines.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

namespace moorage::guard {

extern "C" {
[[gnu::visibility("hidden")]] void moorage_trampolines();
[[gnu::visibility("hidden")]] void moorage_call_with(CallRegisters* registers, void* function,
                                                     std::size_t stack_bytes);
}

namespace {

// The assembly has these figures too.
constexpr std::size_t kTrampolineBytes = 16;
constexpr std::size_t kStackBytes = 1024;
static_assert(kTrampolines == 1024 && sizeof(CallRegisters) == 208);

/// A coroutine's stack may end just above its first frame.
std::size_t readable_stack_bytes(const std::byte* stack) {
  constexpr std::size_t kSmallestPage = 4096;
  const auto start = reinterpret_cast<std::uintptr_t>(stack);
  const std::size_t in_this_page = -start % kSmallestPage;
  if (in_this_page >= kStackBytes) return kStackBytes;
  // The kernel reads the new mask before it finds that the operation is invalid.
  const int saved_errno = errno;
  syscall(SYS_rt_sigprocmask, -1, start + in_this_page, nullptr, sizeof(std::uint64_t));
  const bool is_readable = errno != EFAULT;
  errno = saved_errno;
  return is_readable ? kStackBytes : in_this_page;
}

}  // namespace

CallRegisters call_with(CallRegisters arguments, void* function) {
  moorage_call_with(&arguments, function, readable_stack_bytes(arguments.stack));
  return arguments;
}

void* trampoline(std::size_t index) {
  return reinterpret_cast<std::byte*>(&moorage_trampolines) + index * kTrampolineBytes;
}

}  // namespace moorage::guard

#if defined(__x86_64__)
asm(R"(
  .macro moorage_store base
  mov %rdi, 0(\base)
  mov %rsi, 8(\base)
  mov %rdx, 16(\base)
  mov %rcx, 24(\base)
  mov %r8, 32(\base)
  mov %r9, 40(\base)
  movq $0, 48(\base)
  movq $0, 56(\base)
  mov %rax, 64(\base)
  .irp n, 0, 1, 2, 3, 4, 5, 6, 7
  movups %xmm\n, 80 + 16 * \n(\base)
  .endr
  .endm

  .macro moorage_load base
  mov 0(\base), %rdi
  mov 8(\base), %rsi
  mov 16(\base), %rdx
  mov 24(\base), %rcx
  mov 32(\base), %r8
  mov 40(\base), %r9
  mov 64(\base), %rax
  .irp n, 0, 1, 2, 3, 4, 5, 6, 7
  movups 80 + 16 * \n(\base), %xmm\n
  .endr
  .endm

  .macro moorage_begin name
  .balign 16
  .globl \name
  .hidden \name
  .type \name, @function
\name:
  .cfi_startproc
  .endm

  .macro moorage_open_frame
  push %rbp
  .cfi_def_cfa_offset 16
  .cfi_offset %rbp, -16
  mov %rsp, %rbp
  .cfi_def_cfa_register %rbp
  .endm

  .macro moorage_close_frame
  leave
  .cfi_def_cfa %rsp, 8
  .cfi_restore %rbp
  .endm

  .pushsection .text
  moorage_begin moorage_run_handler
  moorage_open_frame
  sub $208, %rsp
  moorage_store %rsp
  lea 16(%rbp), %rax
  mov %rax, 72(%rsp)
  mov %rsp, %rdi
  mov %r11, %rsi
  call *%r10
  mov %rax, %r11
  moorage_load %rsp
  moorage_close_frame
  test %r11, %r11
  jz 1f
  jmp *%r11
1:
  ret
  .cfi_endproc
  .size moorage_run_handler, . - moorage_run_handler

  moorage_begin moorage_call_with
  moorage_open_frame
  push %rdi
  sub $1024, %rsp
  and $-64, %rsp
  mov %rdi, %r10
  mov %rsi, %r11
  mov %rdx, %rcx
  mov 72(%r10), %rsi
  mov %rsp, %rdi
  rep movsb
  moorage_load %r10
  call *%r11
  mov -8(%rbp), %r10
  moorage_store %r10
  moorage_close_frame
  ret
  .cfi_endproc
  .size moorage_call_with, . - moorage_call_with

  moorage_begin moorage_trampolines
  .set .Lmoorage_index, 0
  .rept 1024
  endbr64
  mov $.Lmoorage_index, %r11d
  jmp 1f
  .balign 16
  .set .Lmoorage_index, .Lmoorage_index + 1
  .endr
1:
  lea moorage_handle_trampoline(%rip), %r10
  jmp moorage_run_handler
  .cfi_endproc
  .size moorage_trampolines, . - moorage_trampolines
  .popsection
)");
#elif defined(__aarch64__)
asm(R"(
  .macro moorage_move pair, single, base
  \pair x0, x1, [\base, #0]
  \pair x2, x3, [\base, #16]
  \pair x4, x5, [\base, #32]
  \pair x6, x7, [\base, #48]
  \single x8, [\base, #64]
  \pair q0, q1, [\base, #80]
  \pair q2, q3, [\base, #112]
  \pair q4, q5, [\base, #144]
  \pair q6, q7, [\base, #176]
  .endm

  .macro moorage_begin name
  .balign 16
  .globl \name
  .hidden \name
  .type \name, %function
\name:
  .cfi_startproc
  .endm

  .macro moorage_open_frame
  stp x29, x30, [sp, #-32]!
  .cfi_def_cfa_offset 32
  .cfi_offset 29, -32
  .cfi_offset 30, -24
  mov x29, sp
  .cfi_def_cfa_register 29
  .endm

  .macro moorage_close_frame
  mov sp, x29
  ldp x29, x30, [sp], #32
  .cfi_def_cfa sp, 0
  .cfi_restore 29
  .cfi_restore 30
  .endm

  .pushsection .text
  moorage_begin moorage_run_handler
  moorage_open_frame
  sub sp, sp, #208
  moorage_move stp, str, sp
  add x9, x29, #32
  str x9, [sp, #72]
  mov x0, sp
  mov x1, x17
  blr x16
  mov x16, x0
  moorage_move ldp, ldr, sp
  moorage_close_frame
  cbz x16, 1f
  br x16
1:
  ret
  .cfi_endproc
  .size moorage_run_handler, . - moorage_run_handler

  moorage_begin moorage_call_with
  moorage_open_frame
  str x0, [x29, #16]
  sub sp, sp, #1024
  mov x9, x0
  mov x16, x1
  ldr x10, [x9, #72]
  cbz x2, 2f
1:
  sub x2, x2, #8
  ldr x11, [x10, x2]
  str x11, [sp, x2]
  cbnz x2, 1b
2:
  moorage_move ldp, ldr, x9
  blr x16
  ldr x9, [x29, #16]
  moorage_move stp, str, x9
  moorage_close_frame
  ret
  .cfi_endproc
  .size moorage_call_with, . - moorage_call_with

  moorage_begin moorage_trampolines
  .set .Lmoorage_index, 0
  .rept 1024
  hint 34  // bti c
  mov x17, #.Lmoorage_index
  b 1f
  nop
  .set .Lmoorage_index, .Lmoorage_index + 1
  .endr
1:
  adrp x16, moorage_handle_trampoline
  add x16, x16, :lo12:moorage_handle_trampoline
  b moorage_run_handler
  .cfi_endproc
  .size moorage_trampolines, . - moorage_trampolines
  .popsection
)");
#else
#error "CUDA runs on x86-64 and AArch64 only"
#endif
