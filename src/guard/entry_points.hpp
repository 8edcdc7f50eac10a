#pragma once

// The guard's stand-ins for the driver's functions, made from driver/table/entry_points.def.

namespace moorage::guard {

/// Whether the table has the symbol, as one that is not harmless. The guard exports these.
[[nodiscard]] bool is_guarded(const char* symbol) noexcept;
/// Whether the table has it as harmless. A symbol that the table lacks is neither.
[[nodiscard]] bool is_harmless(const char* symbol) noexcept;

/// The function to call in place of `real`, the driver's `symbol`. It is `real` itself if that is
/// null or harmless.
[[nodiscard]] void* guarded(const char* symbol, void* real) noexcept;

}  // namespace moorage::guard
