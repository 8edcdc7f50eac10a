// Work that touches memory: sets, copies, advice and prefetches.

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <span>

#include "simulator/cuda/transfer_steps.hpp"

using namespace moorage::simulated;

namespace {

std::uint64_t address_of(const void* pointer) { return reinterpret_cast<std::uint64_t>(pointer); }

/// Where an end may be the host's, the driver takes any address without memory for that, and
/// crashes on it. It is not CUDA_ERROR_INVALID_VALUE, which a caller might count on.
void require_memory_at(Driver& state, const CopyEnd& end) {
  if (end.side == Side::device || end.address == 0 ||
      state.mapping_at(end.address) != state.mappings.end() ||
      state.is_system_memory({end.address, 1})) {
    return;
  }
  state.violate(CUDA_ERROR_ILLEGAL_ADDRESS,
                fmt::format("the driver would take {:#x} for the host's, and crash", end.address));
}

/// Queues all the copies or none.
void queue_copies(Driver& state, std::span<const Copy> copies, CUstream handle, bool waits) {
  const auto stream = state.find_stream(handle);
  if (std::ranges::all_of(copies, &Copy::is_empty)) return;
  if (waits && stream->capture) {
    state.invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                     "the stream is capturing");
  }
  // The driver is done with pageable memory when the call returns.
  const auto writes_pageable = [&](const Copy& copy) { return is_pageable(state, copy.target); };
  const bool blocks = waits || (!stream->capture && std::ranges::any_of(copies, writes_pageable));
  std::vector<Step> steps;
  for (const Copy& copy : copies) {
    if (copy.is_empty()) continue;
    if (!stream->capture) {
      require_memory_at(state, copy.source);
      require_memory_at(state, copy.target);
    }
    steps.push_back(step_of(state, *stream->context, copy, !blocks && !stream->capture));
  }
  for (Step& step : steps) state.enqueue(*stream, std::move(step));
  if (!blocks) return;
  state.timeline.reach({stream->tail()});
  require_no_fault(*stream->context);
}

CUresult queue_copy(std::string_view symbol, const Copy& copy, CUstream handle, bool waits) {
  return entry(symbol, [&](Driver& state) { queue_copies(state, {&copy, 1}, handle, waits); });
}

CUresult queue_set(std::string_view symbol, const CUDA_MEMSET_NODE_PARAMS& set, CUstream handle) {
  return entry(symbol, [&](Driver& state) {
    const auto stream = state.find_stream(handle);
    if (set.width == 0 || set.height == 0) return;
    state.enqueue(*stream, step_of(state, *stream->context, set, stream->capture != nullptr));
  });
}

Copy to_host(void* target, CUdeviceptr source, size_t bytes) {
  return {{address_of(target), Side::any}, {source}, bytes};
}

Copy to_device(CUdeviceptr target, const void* source, size_t bytes) {
  return {{target}, {address_of(source), Side::any}, bytes};
}

Copy unified(CUdeviceptr target, CUdeviceptr source, size_t bytes) {
  return {{target, Side::any}, {source, Side::any}, bytes};
}

Copy copy_of_rows(const CUDA_MEMCPY2D& flat) {
  CUDA_MEMCPY3D deep{.srcMemoryType = flat.srcMemoryType, .dstMemoryType = flat.dstMemoryType};
  deep.srcXInBytes = flat.srcXInBytes;
  deep.srcY = flat.srcY;
  deep.srcHost = flat.srcHost;
  deep.srcDevice = flat.srcDevice;
  deep.srcPitch = flat.srcPitch;
  deep.dstXInBytes = flat.dstXInBytes;
  deep.dstY = flat.dstY;
  deep.dstHost = flat.dstHost;
  deep.dstDevice = flat.dstDevice;
  deep.dstPitch = flat.dstPitch;
  deep.WidthInBytes = flat.WidthInBytes;
  deep.Height = flat.Height;
  deep.Depth = 1;
  return copy_of(deep);
}

void check_hint_location(Driver& state, CUmemLocation location) {
  switch (location.type) {
    case CU_MEM_LOCATION_TYPE_DEVICE:
      (void)state.device(location.id);
      return;
    case CU_MEM_LOCATION_TYPE_HOST_NUMA:
      return require(std::ranges::count(state.numa_nodes, location.id) == 1);
    default:
      return require(location.type == CU_MEM_LOCATION_TYPE_HOST ||
                     location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT);
  }
}

/// Hints take managed memory, or system memory if `device` can use that.
void check_hint_range(Driver& state, Range range, CUdevice device) {
  require(range.bytes > 0 && range.end() > range.address);
  if (state.is_system_memory(range)) return require(state.device(device).model.pageable_access);
  const auto found = state.mapping_at(range.address);
  require(found != state.mappings.end() && found->second.kind == Mapping::Kind::managed &&
          range.end() <= found->first + found->second.bytes);
}

CUdevice device_or(CUmemLocation location, CUdevice otherwise) {
  return location.type == CU_MEM_LOCATION_TYPE_DEVICE ? location.id : otherwise;
}

}  // namespace

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes, CUstream handle) {
  return queue_set(__func__, {address, 0, value, 1, bytes, 1}, handle);
}

CUresult cuMemsetD16Async(CUdeviceptr address, unsigned short value, size_t count,
                          CUstream handle) {
  return queue_set(__func__, {address, 0, value, 2, count, 1}, handle);
}

CUresult cuMemsetD32Async(CUdeviceptr address, unsigned value, size_t count, CUstream handle) {
  return queue_set(__func__, {address, 0, value, 4, count, 1}, handle);
}

CUresult cuMemsetD2D8Async(CUdeviceptr address, size_t pitch, unsigned char value, size_t width,
                           size_t height, CUstream handle) {
  return queue_set(__func__, {address, pitch, value, 1, width, height}, handle);
}

CUresult cuMemsetD2D16Async(CUdeviceptr address, size_t pitch, unsigned short value, size_t width,
                            size_t height, CUstream handle) {
  return queue_set(__func__, {address, pitch, value, 2, width, height}, handle);
}

CUresult cuMemsetD2D32Async(CUdeviceptr address, size_t pitch, unsigned value, size_t width,
                            size_t height, CUstream handle) {
  return queue_set(__func__, {address, pitch, value, 4, width, height}, handle);
}

CUresult cuStreamWriteValue32(CUstream handle, CUdeviceptr address, cuuint32_t value,
                              unsigned /*flags*/) {
  return queue_set(__func__, {address, 0, value, 4, 1, 1}, handle);
}

CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream handle) {
  return queue_copy(__func__, unified(target, source, bytes), handle, false);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream handle) {
  return queue_copy(__func__, {{target}, {source}, bytes}, handle, false);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr target, CUcontext target_context, CUdeviceptr source,
                           CUcontext source_context, size_t bytes, CUstream handle) {
  const Copy copy{{.address = target, .context = target_context},
                  {.address = source, .context = source_context},
                  bytes};
  return queue_copy(__func__, copy, handle, false);
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* copy, CUstream handle) {
  return entry(__func__, [&](Driver& state) {
    queue_copies(state, std::array{copy_of_rows(out(copy))}, handle, false);
  });
}

CUresult cuMemcpy3DAsync(const CUDA_MEMCPY3D* copy, CUstream handle) {
  return entry(__func__, [&](Driver& state) {
    queue_copies(state, std::array{copy_of(out(copy))}, handle, false);
  });
}

CUresult cuMemcpyBatchAsync(CUdeviceptr* targets, CUdeviceptr* sources, size_t* sizes, size_t count,
                            CUmemcpyAttributes* /*attributes*/, size_t* /*starts*/,
                            size_t /*attribute_count*/, CUstream handle) {
  return entry(__func__, [&](Driver& state) {
    require(targets != nullptr && sources != nullptr && sizes != nullptr && count > 0);
    std::vector<Copy> copies(count);
    for (size_t at = 0; at < count; ++at) copies[at] = unified(targets[at], sources[at], sizes[at]);
    queue_copies(state, copies, handle, false);
  });
}

CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t bytes, CUstream handle) {
  return queue_copy(__func__, to_host(target, source, bytes), handle, false);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t bytes, CUstream handle) {
  return queue_copy(__func__, to_device(target, source, bytes), handle, false);
}

CUresult cuMemcpyDtoH(void* target, CUdeviceptr source, size_t bytes) {
  return queue_copy(__func__, to_host(target, source, bytes), CU_STREAM_LEGACY, true);
}

CUresult cuMemcpyHtoD(CUdeviceptr target, const void* source, size_t bytes) {
  return queue_copy(__func__, to_device(target, source, bytes), CU_STREAM_LEGACY, true);
}

CUresult cuMemcpyDtoH_v2_ptds(void* target, CUdeviceptr source, size_t bytes) {
  return queue_copy(__func__, to_host(target, source, bytes), CU_STREAM_PER_THREAD, true);
}

CUresult cuMemcpyHtoD_v2_ptds(CUdeviceptr target, const void* source, size_t bytes) {
  return queue_copy(__func__, to_device(target, source, bytes), CU_STREAM_PER_THREAD, true);
}

CUresult cuMemAdvise(CUdeviceptr address, size_t bytes, CUmem_advise advice,
                     CUmemLocation location) {
  return entry(__func__, [&](Driver& state) {
    CUdevice device = state.current_context().device;
    require(advice >= CU_MEM_ADVISE_SET_READ_MOSTLY && advice <= CU_MEM_ADVISE_UNSET_ACCESSED_BY);
    const bool accessed_by =
        advice == CU_MEM_ADVISE_SET_ACCESSED_BY || advice == CU_MEM_ADVISE_UNSET_ACCESSED_BY;
    // The other kinds of advice ignore the location.
    if (accessed_by || advice == CU_MEM_ADVISE_SET_PREFERRED_LOCATION) {
      check_hint_location(state, location);
      require(!accessed_by || location.type == CU_MEM_LOCATION_TYPE_DEVICE ||
              location.type == CU_MEM_LOCATION_TYPE_HOST);
      device = device_or(location, device);
    }
    check_hint_range(state, {address, bytes}, device);
    state.hints.push_back({address, bytes, advice, location.type, location.id});
  });
}

CUresult cuMemPrefetchAsync(CUdeviceptr address, size_t bytes, CUmemLocation location,
                            unsigned flags, CUstream handle) {
  return entry(__func__, [&](Driver& state) {
    const auto stream = state.find_stream(handle);
    require(flags == 0);
    check_hint_location(state, location);
    check_hint_range(state, {address, bytes}, device_or(location, stream->context->device));
    if (stream->capture) {
      state.invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                       "a prefetch cannot be captured");
    }
    state.enqueue(*stream, {.touches = {{address, bytes}}});
    state.hints.push_back({address, bytes, 0, location.type, location.id});
  });
}
