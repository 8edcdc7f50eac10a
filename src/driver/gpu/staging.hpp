#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

// Copies between the process's first CUDA device and ordinary host memory, for Dask's spilling. Any
// thread may call them. They wait for captures to end, return when the copy is complete, and throw
// `Error`.

namespace moorage::gpu {

/// Opens the device's primary context, for the life of the process.
void open_staging();

/// First waits for all work on the device, since any stream may still be writing `source`.
void download(std::uintptr_t source, std::span<std::byte> target);

/// `target` must be ready for use on the legacy default stream.
void upload(std::span<const std::byte> source, std::uintptr_t target);

}  // namespace moorage::gpu
