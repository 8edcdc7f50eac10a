#pragma once

#include "driver/link/memory_server.hpp"

// cuMemAlloc's memory goes with its context. These are as in `MemoryServer`.
namespace moorage::native {

CUresult routes_changed() noexcept;
CUresult context_opened() noexcept;
CUresult context_closed(CUcontext context) noexcept;
CUresult close_primary(CUdevice device, const PrimaryCall* call) noexcept;

/// Whether the thread's current context has been destroyed, or is a primary one that is closed. The
/// driver then refuses to allocate, free or export.
[[nodiscard]] bool is_current_context_gone();

}  // namespace moorage::native
