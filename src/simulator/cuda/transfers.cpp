// Work that touches memory: sets, copies, advice and prefetches.

#include <algorithm>
#include <cstring>

#include "simulator/cuda/driver.hpp"

using namespace moorage::simulated;

namespace {

enum class Use { read, write };

bool may_use(const Context& context, const Mapping& mapping, Use use) {
  switch (mapping.kind) {
    case Mapping::Kind::reserved:
      return (use == Use::read ? mapping.readers : mapping.writers).contains(context.device);
    case Mapping::Kind::plain:
      return mapping.pages->device == context.device ||
             context.peers.contains(mapping.pages->device);
    default:
      return true;
  }
}

bool in_reservation(const Driver& state, std::uint64_t address) {
  const auto after = state.reservations.upper_bound(address);
  return after != state.reservations.begin() &&
         address - std::prev(after)->first < std::prev(after)->second;
}

/// Ordinary memory of the process, which a device can use under HMM or ATS.
bool is_system_memory(Driver& state, Range range) {
  return state.mapping_at(range.address) == state.mappings.end() &&
         !in_reservation(state, range.address) && is_host_memory(range.address, range.bytes);
}

void check_device_range(Driver& state, const Context& context, Range range, Use use) {
  require(range.end() >= range.address);
  if (state.device(context.device).model.pageable_access && is_system_memory(state, range)) return;
  for (std::uint64_t address = range.address; address < range.end();) {
    const auto found = state.mapping_at(address);
    require(found != state.mappings.end() && may_use(context, found->second, use));
    address = found->first + found->second.bytes;
    // Only mapped pages can be crossed; other allocations are neighbours by chance.
    require(address >= range.end() || found->second.kind == Mapping::Kind::reserved);
  }
}

/// Does a copy between the host and `range` on a default stream, and waits for it.
CUresult copy_now(std::string_view symbol, CUstream handle, void* target, const void* source,
                  Range range, Use use) {
  return entry(symbol, [&](Driver& state) {
    const auto stream = state.find_stream(handle);
    if (range.bytes == 0) return;
    require(target != nullptr && source != nullptr);
    if (stream->capture) {
      state.invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                       "the stream is capturing");
    }
    check_device_range(state, *stream->context, range, use);
    state.enqueue(
        *stream, {.touches = {range}, .action = [=] { std::memcpy(target, source, range.bytes); }});
    state.timeline.reach({stream->tail()});
  });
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
  if (is_system_memory(state, range)) return require(state.device(device).model.pageable_access);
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
    check_device_range(state, *stream->context, {address, bytes}, Use::write);
    state.enqueue(*stream, {.touches = {{address, bytes}},
                            .action = [=] { std::memset(as_pointer(address), value, bytes); }});
  });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream handle) {
  return entry(__func__, [&](Driver& state) {
    const auto stream = state.find_stream(handle);
    if (bytes == 0) return;
    check_device_range(state, *stream->context, {source, bytes}, Use::read);
    check_device_range(state, *stream->context, {target, bytes}, Use::write);
    const auto copy = [=] { std::memmove(as_pointer(target), as_pointer(source), bytes); };
    state.enqueue(*stream, {.touches = {{source, bytes}, {target, bytes}}, .action = copy});
  });
}

CUresult cuMemcpyDtoH(void* target, CUdeviceptr source, size_t bytes) {
  return copy_now(__func__, CU_STREAM_LEGACY, target, as_pointer(source), {source, bytes},
                  Use::read);
}

CUresult cuMemcpyHtoD(CUdeviceptr target, const void* source, size_t bytes) {
  return copy_now(__func__, CU_STREAM_LEGACY, as_pointer(target), source, {target, bytes},
                  Use::write);
}

CUresult cuMemcpyDtoH_v2_ptds(void* target, CUdeviceptr source, size_t bytes) {
  return copy_now(__func__, CU_STREAM_PER_THREAD, target, as_pointer(source), {source, bytes},
                  Use::read);
}

CUresult cuMemcpyHtoD_v2_ptds(CUdeviceptr target, const void* source, size_t bytes) {
  return copy_now(__func__, CU_STREAM_PER_THREAD, as_pointer(target), source, {target, bytes},
                  Use::write);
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
