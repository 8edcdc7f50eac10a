#include "memory/pool/order/stream_mark.hpp"

#include "driver/gpu/gate.hpp"
#include "driver/gpu/other_contexts.hpp"

namespace moorage::pool {
namespace {

/// The context whose events can be recorded on the stream, or null.
std::shared_ptr<gpu::Context> context_for_events(const gpu::Device& device, gpu::Stream stream) {
  CUcontext handle = gpu::context_of(stream);
  if (handle == nullptr) return nullptr;
  if (device.context()->is(handle)) return device.context();
  if (auto other = gpu::other_contexts().find(handle)) return other;
  // A green context takes the primary one's events, but has default streams of its own.
  return gpu::is_default(stream) ? nullptr : device.context();
}

bool is_legacy_idle(gpu::Context& context) {
  // The question would ruin the capture of a blocking stream.
  const gpu::BetweenCaptures between;
  if (!between || context.is_closing()) return false;
  const auto alive = context.lease();
  if (!alive) return true;
  const gpu::OwnCalls own;
  const gpu::Current current{context.handle()};
  return gpu::is_idle(nullptr);
}

}  // namespace

StreamMark StreamMark::at_end_of(const gpu::Device& device, gpu::Stream stream) try {
  const gpu::OwnCalls own;
  const gpu::Relaxed relaxed;
  auto context = context_for_events(device, stream);
  if (!context) return {};
  // The epoch ends first, so that all its work is queued by the time of the event.
  StreamMark mark{gpu::Fences::end_epoch(), std::make_shared<gpu::Event>(std::move(context))};
  mark.event->record_on(stream);
  return mark;
} catch (const CudaError&) {
  return {};
}

StreamMark StreamMark::when_legacy_is_idle(const gpu::Device& device) {
  return {.epoch = gpu::Fences::end_epoch(), .idle_context = device.context()};
}

bool StreamMark::is_passed() const try {
  return event ? event->has_finished() : idle_context && is_legacy_idle(*idle_context);
} catch (const CudaError&) {
  return false;
}

}  // namespace moorage::pool
