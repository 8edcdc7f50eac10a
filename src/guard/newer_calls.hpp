#pragma once

#include "driver/table/newer_types.hpp"
#include "guard/behaviours.hpp"
#include "guard/descriptions.hpp"

// The describers and behaviours of functions that came after CUDA 13.0. A `void*` stands for a
// type that its headers lack.

namespace moorage::guard {
namespace describe {

void copy_with_attributes(Description& it, CUdeviceptr target, CUdeviceptr source, size_t bytes,
                          CUmemcpyAttributes* attributes);
void copy_3d_with_attributes(Description& it, const CUDA_MEMCPY3D_BATCH_OP* copy,
                             unsigned long long flags);
void fabric_copies(Description& it, size_t count, const FabricCopy* batch,
                   unsigned long long flags);

}  // namespace describe

inline constexpr auto& begin_recapture = begin_capture<CUstreamCaptureMode, CUgraph, void*, void*>;

/// A capture into a graphics command list, which a graphics queue runs later.
CUresult begin_graphics_capture(Real<CUstream, void*> real, CUstream stream, void* parameters);
CUresult end_graphics_capture(Real<CUstream> real, CUstream stream);

}  // namespace moorage::guard
