#include "pool/fence.hpp"

#include <algorithm>
#include <mutex>

#include "pool/device.hpp"

namespace moorage::pool {
namespace {

bool is_done(CUresult result) {
  if (result == CUDA_ERROR_NOT_READY) return false;
  cuda().check(result, "asking whether a stream has finished");
  return true;
}

void mark_idle(Lane& lane, std::uint64_t epoch) {
  const std::lock_guard lock{lane.lock};
  lane.idle_epoch = std::max(lane.idle_epoch, epoch);
}

/// True if the fence is still outstanding.
bool check_fence(Lane& lane, std::uint64_t wanted, std::atomic<std::uint64_t>* waits) {
  std::unique_lock lock{lane.lock};
  const std::uint64_t epoch = lane.fence_epoch;
  CUevent fence = lane.fence;
  lock.unlock();
  if (epoch <= lane.idle_epoch) return false;
  // If a free records the event again meanwhile, it only moves later in the same stream.
  if (!has_finished(fence, epoch >= wanted ? waits : nullptr)) return true;
  mark_idle(lane, epoch);
  return false;
}

}  // namespace

bool has_finished(CUevent event, std::atomic<std::uint64_t>* waits) {
  if (is_done(cuda().cuEventQuery(event))) return true;
  if (waits == nullptr) return false;
  ++*waits;
  cuda().check(cuda().cuEventSynchronize(event), "waiting for a stream");
  return true;
}

void record_fence(Lane& lane, CUstream stream) {
  if (lane.fence == nullptr &&
      cuda().cuEventCreate(&lane.fence, CU_EVENT_DISABLE_TIMING) != CUDA_SUCCESS) {
    lane.fence = nullptr;
    return;
  }
  if (cuda().cuEventRecord(lane.fence, stream) == CUDA_SUCCESS) lane.fence_epoch = lane.epoch++;
}

void catch_up(Lane& lane, std::uint64_t epoch, std::optional<CUstream> stream,
              std::atomic<std::uint64_t>* waits) {
  if (lane.idle_epoch >= epoch) return;
  const bool outstanding = check_fence(lane, epoch, waits);
  if (lane.idle_epoch >= epoch || !stream || may_be_capturing(*stream)) return;
  // An outstanding fence is left in place: on a stream that is always busy, one that was moved at
  // every look would never be seen complete.
  if (outstanding && waits == nullptr) return;

  std::unique_lock lock{lane.lock};
  const std::uint64_t closed = lane.epoch++;
  lock.unlock();
  if (is_done(cuda().cuStreamQuery(*stream))) {
    mark_idle(lane, closed);
    return;
  }
  lock.lock();
  record_fence(lane, *stream);
  lock.unlock();
  if (waits != nullptr) check_fence(lane, epoch, waits);
}

}  // namespace moorage::pool
