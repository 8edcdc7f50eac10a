// Work that touches memory: sets, copies, advice and prefetches.

#include <algorithm>
#include <cstring>

#include "simulator/cuda/driver.hpp"

using namespace moorage::simulated;

namespace {

/// What one end of a copy may be.
enum class Side { device, any };

struct Copy {
  std::uint64_t target = 0;
  Side target_side = Side::device;
  std::uint64_t source = 0;
  Side source_side = Side::device;
  std::uint64_t bytes = 0;
  // Between GPUs, each end is reached as its own context would. Null is the stream's.
  CUcontext target_context = nullptr;
  CUcontext source_context = nullptr;
};

std::uint64_t address_of(const void* pointer) { return reinterpret_cast<std::uint64_t>(pointer); }

/// Whether this end is ordinary host memory. Refuses one that the context cannot use.
bool check_end(Driver& state, const Context& context, Range range, Side side, Use use) {
  require(range.address != 0);
  if (side != Side::device && state.is_unknown(range.address)) return true;
  require(state.can_reach(context, range, use));
  return false;
}

CUresult queue_copy(std::string_view symbol, Copy copy, CUstream handle, bool waits) {
  return entry(symbol, [&](Driver& state) {
    const auto stream = state.find_stream(handle);
    if (copy.bytes == 0) return;
    if (waits && stream->capture) {
      state.invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                       "the stream is capturing");
    }
    const auto context_of = [&](CUcontext given) {
      return given != nullptr ? &state.context(given) : stream->context;
    };
    const Context* reader = context_of(copy.source_context);
    const Context* writer = context_of(copy.target_context);
    const Range to{copy.target, copy.bytes};
    Range from{copy.source, copy.bytes};
    const bool from_pageable = check_end(state, *reader, from, copy.source_side, Use::read);
    const bool to_pageable = check_end(state, *writer, to, copy.target_side, Use::write);
    Step step{.checks_itself = true};
    if (!from_pageable) step.touches.push_back(from);
    if (!to_pageable) step.touches.push_back(to);
    // The driver is done with pageable memory when the call returns.
    std::shared_ptr<std::string> staged;
    const bool blocks = waits || (to_pageable && !stream->capture);
    if (from_pageable && !blocks && !stream->capture) {
      staged =
          std::make_shared<std::string>(static_cast<char*>(as_pointer(from.address)), from.bytes);
      from.address = address_of(staged->data());
    }
    step.action = [&state, reader, writer, from, to, from_pageable, to_pageable, staged] {
      if (!from_pageable && !state.reach_or_fault(from, Use::read, reader)) return;
      if (!to_pageable && !state.reach_or_fault(to, Use::write, writer)) return;
      state.copy_bytes(to.address, from.address, to.bytes);
      state.timeline.running().nanoseconds +=
          std::max(state.nanoseconds_for(from), state.nanoseconds_for(to));
    };
    state.enqueue(*stream, std::move(step));
    if (!blocks) return;
    state.timeline.reach({stream->tail()});
    require_no_fault(*stream->context);
  });
}

Copy to_host(void* target, CUdeviceptr source, size_t bytes) {
  return {address_of(target), Side::any, source, Side::device, bytes};
}

Copy to_device(CUdeviceptr target, const void* source, size_t bytes) {
  return {target, Side::device, address_of(source), Side::any, bytes};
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
  return entry(__func__, [&](Driver& state) {
    const auto stream = state.find_stream(handle);
    if (bytes == 0) return;
    const Range range{address, bytes};
    require(state.can_reach(*stream->context, range, Use::write));
    const auto set = [&state, range, value] {
      if (!state.reach_or_fault(range, Use::write)) return;
      std::memset(as_pointer(range.address), value, range.bytes);
      state.timeline.running().nanoseconds += state.nanoseconds_for(range);
    };
    state.enqueue(*stream, {.touches = {range}, .action = set, .checks_itself = true});
  });
}

CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream handle) {
  return queue_copy(__func__, {target, Side::any, source, Side::any, bytes}, handle, false);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream handle) {
  return queue_copy(__func__, {.target = target, .source = source, .bytes = bytes}, handle, false);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr target, CUcontext target_context, CUdeviceptr source,
                           CUcontext source_context, size_t bytes, CUstream handle) {
  return queue_copy(
      __func__, {target, Side::device, source, Side::device, bytes, target_context, source_context},
      handle, false);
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
