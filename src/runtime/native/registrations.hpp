#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>

// Memory that is given to another device. See `MemoryServer`.
namespace moorage::native {

/// As `pin`, for a caller that is answering the guard already.
void pin_range(std::uint64_t address, std::uint64_t bytes, std::uint64_t* registration = nullptr);

CUresult pin(CUdeviceptr address, std::size_t bytes, std::uint64_t* registration) noexcept;
CUresult deregister(std::uint64_t registration) noexcept;

}  // namespace moorage::native
