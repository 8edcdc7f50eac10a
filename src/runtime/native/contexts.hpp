#pragma once

#include "driver/link/memory_server.hpp"

// cuMemAlloc's memory goes with its context. These are the news of `MemoryServer`.
namespace moorage::native {

CUresult routes_changed() noexcept;
CUresult context_closed(CUcontext context) noexcept;
CUresult primary_released(CUdevice device) noexcept;
CUresult primary_resetting(CUdevice device) noexcept;
CUresult primary_reset(CUdevice device) noexcept;

}  // namespace moorage::native
