// Contexts, and each thread's stack of them.

#include <algorithm>

#include "simulator/cuda/driver.hpp"

namespace moorage::simulated {

Device& Driver::device(CUdevice ordinal) {
  require(ordinal >= 0 && ordinal < std::ssize(devices), CUDA_ERROR_INVALID_DEVICE);
  return devices[static_cast<std::size_t>(ordinal)];
}

bool Driver::are_peers(CUdevice first, CUdevice second) {
  const DeviceModel& one = device(first).model;
  const DeviceModel& other = device(second).model;
  return first != second && !one.slice && !other.slice && one.name == other.name;
}

Context& Driver::context(CUcontext handle) {
  const auto found = std::ranges::find(contexts, reinterpret_cast<Context*>(handle),
                                       [](Context& candidate) { return &candidate; });
  require(found != contexts.end(), CUDA_ERROR_INVALID_CONTEXT);
  return *found;
}

Context& Driver::current_context() {
  const std::vector<Context*>& stack = this_thread().contexts;
  require(!stack.empty(), CUDA_ERROR_INVALID_CONTEXT);
  require(stack.back()->alive, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  return *stack.back();
}

void Driver::drain(const Context& context) {
  std::vector<Point> tails;
  for (const auto& stream : timeline.busy()) {
    if (stream->context == &context) tails.push_back(stream->tail());
  }
  timeline.reach(tails);
}

namespace {

CUcontext handle_of(Context* context) { return reinterpret_cast<CUcontext>(context); }

void open_context(Driver& state, Context& context) {
  Device& device = state.device(context.device);
  require(device.free_bytes() >= device.context_cost, CUDA_ERROR_OUT_OF_MEMORY);
  ++device.contexts;
  context = {.device = context.device, .alive = true};
  context.legacy_stream = state.new_stream(context, true);
}

/// Pages from cuMemCreate belong to the device, and outlive its contexts.
void close_context(Driver& state, Context& context) {
  state.drain(context);
  if (!std::exchange(context.alive, false)) return;
  --state.device(context.device).contexts;
  std::vector<std::uint64_t> owned;
  for (const auto& [address, mapping] : state.mappings) {
    if (mapping.context == &context) owned.push_back(address);
  }
  for (const std::uint64_t address : owned) state.remove(address);
  for (const auto& [handle, stream] : state.streams) {
    if (stream->context == &context) stream->destroyed = true;
  }
  std::erase_if(state.events, [&](const auto& event) { return event.second.context == &context; });
}

CUresult create_context(CUcontext* handle, unsigned flags, CUdevice device) {
  return entry("cuCtxCreate", [&](Driver& state) {
    require(handle != nullptr && (flags & ~unsigned{CU_CTX_FLAGS_MASK}) == 0);
    Context& context = state.contexts.emplace_back(Context{.device = device});
    open_context(state, context);
    this_thread().contexts.push_back(&context);
    *handle = handle_of(&context);
  });
}

}  // namespace
}  // namespace moorage::simulated

using namespace moorage::simulated;

CUresult cuDevicePrimaryCtxRetain(CUcontext* handle, CUdevice ordinal) {
  return entry(__func__, [&](Driver& state) {
    require(handle != nullptr);
    Device& device = state.device(ordinal);
    if (device.primary == nullptr) {
      device.primary = &state.contexts.emplace_back(Context{.device = ordinal});
    }
    if (!device.primary->alive) open_context(state, *device.primary);
    ++device.primary_references;
    *handle = handle_of(device.primary);
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice ordinal) {
  return entry(__func__, [&](Driver& state) {
    Device& device = state.device(ordinal);
    require(device.primary_references > 0, CUDA_ERROR_INVALID_CONTEXT);
    if (--device.primary_references == 0) close_context(state, *device.primary);
  });
}

CUresult cuDevicePrimaryCtxReset(CUdevice ordinal) {
  return entry(__func__, [&](Driver& state) {
    if (Context* primary = state.device(ordinal).primary) close_context(state, *primary);
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice ordinal, unsigned* flags, int* active) {
  return entry(__func__, [&](Driver& state) {
    const Context* primary = state.device(ordinal).primary;
    out(flags) = 0;
    out(active) = primary != nullptr && primary->alive;
  });
}

CUresult cuCtxCreate_v2(CUcontext* context, unsigned flags, CUdevice device) {
  return create_context(context, flags, device);
}

CUresult cuCtxCreate_v3(CUcontext* context, CUexecAffinityParam*, int, unsigned flags,
                        CUdevice device) {
  return create_context(context, flags, device);
}

CUresult cuCtxCreate_v4(CUcontext* context, CUctxCreateParams*, unsigned flags, CUdevice device) {
  return create_context(context, flags, device);
}

CUresult cuCtxDestroy(CUcontext handle) {
  return entry(__func__, [&](Driver& state) {
    require(handle != nullptr);
    Context& context = state.context(handle);
    require(context.alive && state.device(context.device).primary != &context,
            CUDA_ERROR_INVALID_CONTEXT);
    close_context(state, context);
    std::vector<Context*>& stack = this_thread().contexts;
    if (!stack.empty() && stack.back() == &context) stack.pop_back();
  });
}

CUresult cuCtxGetCurrent(CUcontext* handle) {
  return entry(__func__, [&](Driver&) {
    const std::vector<Context*>& stack = this_thread().contexts;
    out(handle) = stack.empty() ? nullptr : handle_of(stack.back());
  });
}

CUresult cuCtxSetCurrent(CUcontext handle) {
  return entry(__func__, [&](Driver& state) {
    Context* context = handle != nullptr ? &state.context(handle) : nullptr;
    std::vector<Context*>& stack = this_thread().contexts;
    if (!stack.empty()) stack.pop_back();
    if (context != nullptr) stack.push_back(context);
  });
}

CUresult cuCtxPushCurrent(CUcontext handle) {
  return entry(__func__, [&](Driver& state) {
    require(handle != nullptr);
    this_thread().contexts.push_back(&state.context(handle));
  });
}

CUresult cuCtxPopCurrent(CUcontext* handle) {
  return entry(__func__, [&](Driver&) {
    std::vector<Context*>& stack = this_thread().contexts;
    require(!stack.empty(), CUDA_ERROR_INVALID_CONTEXT);
    if (handle != nullptr) *handle = handle_of(stack.back());
    stack.pop_back();
  });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return entry(__func__, [&](Driver& state) { out(device) = state.current_context().device; });
}

CUresult cuCtxSynchronize() {
  return entry(__func__, [&](Driver& state) {
    const Context& context = state.current_context();
    for (const auto& capture : state.captures) {
      if (capture->streams.front()->context != &context) continue;
      state.invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                       "a stream of the context is capturing");
    }
    state.drain(context);
  });
}

CUresult cuCtxEnablePeerAccess(CUcontext handle, unsigned flags) {
  return entry(__func__, [&](Driver& state) {
    Context& context = state.current_context();
    const Context& peer = state.context(handle);
    require(flags == 0);
    require(peer.alive, CUDA_ERROR_INVALID_CONTEXT);
    require(state.are_peers(context.device, peer.device), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    require(context.peers.insert(peer.device).second, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
  });
}

CUresult cuCtxGetDevice_v2(CUdevice* device, CUcontext handle) {
  return entry(__func__, [&](Driver& state) {
    out(device) = (handle != nullptr ? state.context(handle) : state.current_context()).device;
  });
}
