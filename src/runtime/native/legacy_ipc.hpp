#pragma once

#include <cuda.h>

// Legacy IPC on a pool's mapped pages, which the driver cannot export that way. The handle holds a
// ticket instead. See `MemoryServer`.
namespace moorage::native {

CUresult get_handle(CUipcMemHandle* handle, CUdeviceptr address) noexcept;
CUresult open_handle(CUdeviceptr* address, CUipcMemHandle handle, unsigned flags) noexcept;
CUresult close_handle(CUdeviceptr address) noexcept;

}  // namespace moorage::native
