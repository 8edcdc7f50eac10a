#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

// Standing before a function whose signature is not known, on x86-64 and AArch64.

namespace moorage::guard {

/// Every register that can hold an argument or a result. The assembly depends on this layout.
struct CallRegisters {
  /// The integer arguments, in order. x86-64 has six, and the last two are zero.
  std::array<std::uint64_t, 8> words;
  /// rax, which counts a variadic call's vectors, or x8, which points to room for a large result.
  std::uint64_t extra;
  /// The first argument that is on the stack.
  const std::byte* stack;
  alignas(16) std::array<std::byte, 128> vectors;

  /// The return address, while a `CallHandler` runs.
  [[nodiscard]] const void* caller() const {
#if defined(__x86_64__)
    return reinterpret_cast<const void* const*>(stack)[-1];
#else
    return reinterpret_cast<const void* const*>(stack)[-3];
#endif
  }

  [[nodiscard]] std::uint64_t result() const {
#if defined(__x86_64__)
    return extra;
#else
    return words[0];
#endif
  }
};

/// Stands in for a function. It gives the address to jump to, with the caller's stack untouched. Or
/// it gives null, having left the function's results in `registers`.
///
/// A stub runs one by jumping to `moorage_run_handler`, with the handler in r10 or x16, and `which`
/// in r11 or x17.
using CallHandler = void*(CallRegisters& registers, std::uintptr_t which);

/// Calls `function` with these arguments and the first kilobyte of those on the stack.
[[nodiscard]] CallRegisters call_with(CallRegisters arguments, void* function);

inline constexpr std::size_t kTrampolines = 1024;
/// A function that runs `moorage_handle_trampoline` with this index.
[[nodiscard]] void* trampoline(std::size_t index);
extern "C" CallHandler moorage_handle_trampoline;

}  // namespace moorage::guard
