#pragma once

#include <array>
#include <cstdint>

#include "guard/behaviours.hpp"

// Devices that use the GPU's memory with no work that the guard sees: network cards, storage, and
// the GPU's own video, ray-tracing and graphics engines. They hold pages, not addresses, so a page
// that moved would be lost to them.

// The functions of other libraries that give memory to such a device, or take it back:
// X(symbol, range, failure).
// `range` finds the memory among the arguments, and is null for a function that takes it back.
// `failure` is the result with no such library.
#define MOORAGE_REGISTRATIONS(X)               \
  X(ibv_reg_mr, range_at<1>, 0)                \
  X(ibv_reg_mr_iova, range_at<1>, 0)           \
  X(ibv_reg_mr_iova2, range_at<1>, 0)          \
  X(ibv_reg_mr_ex, range_in_attributes, 0)     \
  X(ibv_rereg_mr, changed_range, UINTPTR_MAX)  \
  X(mlx5dv_devx_umem_reg, range_at<1>, 0)      \
  X(mlx5dv_devx_umem_reg_ex, range_in_umem, 0) \
  X(gdr_pin_buffer, range_at<1>, ENOSYS)       \
  X(gdr_pin_buffer_v2, range_at<1>, ENOSYS)    \
  X(cuFileBufRegister, range_at<0>, 5001)      \
  X(ibv_dereg_mr, nullptr, ENOSYS)             \
  X(mlx5dv_devx_umem_dereg, nullptr, ENOSYS)   \
  X(cuFileBufDeregister, nullptr, 5001)

namespace moorage::guard {

// ---- Memory that a call names

/// Each of those functions takes up to six integers or pointers, and returns one.
using CallWords = std::array<std::uintptr_t, 6>;

// These two may be called before the C library works, as they are when a sanitizer starts.
[[nodiscard]] bool is_registration(const char* symbol) noexcept;
[[nodiscard]] bool starts_engine(const char* symbol) noexcept;

/// Pins the memory that the call names, and then makes it; or the reverse. `real` may be null.
std::uintptr_t register_memory(const char* symbol, void* real, const CallWords& arguments);
/// The function to call in place of `real`, which is that registration.
[[nodiscard]] void* around_registration(const char* symbol, void* real) noexcept;

void pin_memory(std::uint64_t address, std::uint64_t bytes);

// ---- Engines, which may use any memory

/// As `GuardLink::engine_in_use`.
[[nodiscard]] const char* engine_in_use() noexcept;
/// The program has looked up a function for which `starts_engine` is true.
void note_engine_entry(const char* symbol) noexcept;
/// A graphics queue is about to get the program's memory.
void note_graphics_engine() noexcept;

template <typename... Arguments>
CUresult feed_graphics(Real<Arguments...> real, Arguments... arguments) {
  note_graphics_engine();
  return pass_on(real, arguments...);
}

}  // namespace moorage::guard
