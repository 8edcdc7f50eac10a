#pragma once

#include <cuda.h>

#include <cstddef>

// The driver's answers about an address, as if each region of a pool's pages, and each imported
// one, had come from cudaMalloc. Libraries choose how to send memory by these answers, so they must
// all tell the same story. See `MemoryServer`.
namespace moorage::native {

CUresult get_range(CUdeviceptr* base, std::size_t* bytes, CUdeviceptr address) noexcept;
CUresult get_attribute(void* value, CUpointer_attribute which, CUdeviceptr address) noexcept;
CUresult get_attributes(unsigned count, CUpointer_attribute* which, void** values,
                        CUdeviceptr address) noexcept;
CUresult set_attribute(const void* value, CUpointer_attribute which, CUdeviceptr address) noexcept;
CUresult get_access(unsigned long long* flags, const CUmemLocation* location,
                    CUdeviceptr address) noexcept;
CUresult export_to_device(void* handle, CUdeviceptr address, std::size_t bytes,
                          CUmemRangeHandleType type, unsigned long long flags) noexcept;
CUresult engine_starts() noexcept;

}  // namespace moorage::native
