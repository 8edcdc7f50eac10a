#pragma once

namespace moorage::guard {

/// A sanitizer looks `strcmp` up through the guard, before that can be called.
[[nodiscard]] inline bool is_same_symbol(const char* first, const char* second) {
  for (; *first == *second; ++first, ++second) {
    if (*first == '\0') return true;
  }
  return false;
}

/// The C library's `dlsym`, read from its symbol table. The guard's own `dlsym` and `dlvsym` hide
/// the only functions that could find it. It calls nothing, so it works while a sanitizer starts.
[[nodiscard]] void* find_libc_dlsym() noexcept;

}  // namespace moorage::guard
