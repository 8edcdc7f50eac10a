#include "guard/newer_calls.hpp"

#include <span>

#include "guard/other_devices.hpp"

namespace moorage::guard {
namespace describe {

void copy_with_attributes(Description& it, CUdeviceptr target, CUdeviceptr source, size_t bytes,
                          CUmemcpyAttributes* /*attributes*/) {
  copy(it, target, source, bytes);
}

void copy_3d_with_attributes(Description& it, const CUDA_MEMCPY3D_BATCH_OP* copy,
                             unsigned long long flags) {
  copies_3d(it, 1, copy, flags);
}

void fabric_copies(Description& it, size_t count, const FabricCopy* batch,
                   unsigned long long /*flags*/) {
  if (batch == nullptr) return;
  using Place = FabricCopy::Place;
  for (const FabricCopy& one : std::span{batch, count}) {
    if (one.source.place == Place::pointer && one.target.place == Place::pointer) {
      copy(it, one.target.address, one.source.address, one.bytes);
      continue;
    }
    // What an endpoint reaches was pinned when it was bound.
    for (const FabricCopy::End& end : {one.target, one.source}) {
      if (end.place == Place::pointer) {
        it.add_span(end.address, one.bytes);
      } else if (end.place != Place::endpoint) {
        it.work.kind = Work::Kind::unknown;
        return;
      }
    }
  }
}

}  // namespace describe

CUresult begin_graphics_capture(Real<CUstream, void*> real, CUstream stream, void* parameters) {
  // Nothing shows when that queue runs the work, so from now on no page may move.
  note_graphics_engine();
  return begin_capture(real, stream, parameters);
}

CUresult end_graphics_capture(Real<CUstream> real, CUstream stream) {
  const CUresult result = pass_on(real, stream);
  if (result == CUDA_SUCCESS) feed_capture_ended(stream);
  return result;
}

}  // namespace moorage::guard
