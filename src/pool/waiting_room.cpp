#include "pool/waiting_room.hpp"

#include <algorithm>

#include "moorage/moorage.h"
#include "pool/fence.hpp"

namespace moorage::pool {

WaitingRoom::~WaitingRoom() {
  for (const Entries* entries : {&for_events_, &for_device_}) {
    for (const Entry& entry : *entries) {
      for (const Event& event : entry.events) cuda().cuEventDestroy(event.handle);
    }
  }
  for (const auto& [ordinal, source] : sources_) {
    for (CUevent event : source.spares) cuda().cuEventDestroy(event);
  }
}

void WaitingRoom::admit(Lane& lane, Range* range, const std::vector<DeviceStream>& streams) {
  const std::lock_guard lock{mutex_};
  // Keeps the list short in a pool so roomy that nobody collects.
  const auto is_done = [](Event event) {
    return cuda().cuEventQuery(event.handle) == CUDA_SUCCESS;
  };
  while (!for_events_.empty() && std::ranges::all_of(for_events_.front().events, is_done)) {
    let_go(for_events_, for_events_.begin());
  }

  Entry entry{.lane = &lane, .range = range, .size = range->size, .number = admissions_++};
  bool tied = true;
  for (const DeviceStream user : streams) tied = record(entry, user) && tied;
  bytes_ += entry.size;
  if (!tied) bytes_for_device_ += entry.size;
  (tied ? for_events_ : for_device_).push_back(std::move(entry));
}

bool WaitingRoom::record(Entry& entry, DeviceStream user) try {
  EventSource& source = sources_.try_emplace(user.device, user.device).first->second;
  const Device::Current current{source.device};
  // An event recorded in a capture belongs to the graph, and cannot be queried.
  if (user.stream == MOORAGE_STREAM_ANY || may_be_capturing(user.stream)) return false;
  CUevent event = nullptr;
  if (!source.spares.empty()) {
    event = source.spares.back();
    source.spares.pop_back();
  } else if (cuda().cuEventCreate(&event, CU_EVENT_DISABLE_TIMING) != CUDA_SUCCESS) {
    return false;
  }
  entry.events.push_back({event, &source});
  return cuda().cuEventRecord(event, user.stream) == CUDA_SUCCESS;
} catch (const CudaError&) {
  return false;  // The block has left the index already, so it must not be dropped.
}

bool WaitingRoom::collect(std::atomic<std::uint64_t>* waits) {
  if (bytes_ == bytes_for_device_) return false;
  std::unique_lock lock{mutex_};
  if (waits != nullptr) {
    std::vector<Event> events;
    for (const Entry& entry : for_events_) {
      events.insert(events.end(), entry.events.begin(), entry.events.end());
    }
    // Events are reused but never destroyed, so at worst this waits for a later block.
    lock.unlock();
    for (const Event& event : events) static_cast<void>(has_finished(event.handle, waits));
    lock.lock();
  }
  const std::size_t before = for_events_.size();
  for (auto entry = for_events_.begin(); entry != for_events_.end();) {
    const bool done = std::ranges::all_of(
        entry->events, [](Event event) { return has_finished(event.handle, nullptr); });
    entry = done ? let_go(for_events_, entry) : std::next(entry);
  }
  return for_events_.size() < before;
}

void WaitingRoom::synchronize() {
  std::unique_lock lock{mutex_};
  const std::uint64_t admissions = admissions_;
  std::vector<const Device*> devices;
  devices.reserve(sources_.size());
  for (const auto& [ordinal, source] : sources_) devices.push_back(&source.device);
  lock.unlock();
  cuda().check(cuda().cuCtxSynchronize(), "waiting for the GPU");
  for (const Device* device : devices) {
    const Device::Current current{*device};
    cuda().check(cuda().cuCtxSynchronize(), "waiting for a GPU that uses the pool");
  }
  lock.lock();
  for (Entries* entries : {&for_events_, &for_device_}) {
    while (!entries->empty() && entries->front().number < admissions) {
      let_go(*entries, entries->begin());
    }
  }
}

std::uint64_t WaitingRoom::page_bytes(std::uint64_t page_size) {
  const std::lock_guard lock{mutex_};
  std::uint64_t bytes = 0;
  for (const Entries* entries : {&for_events_, &for_device_}) {
    for (const Entry& entry : *entries) {
      if (entry.lane->key.spill || entry.lane->in_open_arena()) continue;
      const Extent block = entry.range->extent();
      bytes += excess(round_down(block.end, page_size), round_up(block.start, page_size));
    }
  }
  return bytes;
}

WaitingRoom::Entries::iterator WaitingRoom::let_go(Entries& entries, Entries::iterator entry) {
  for (const Event& event : entry->events) event.source->spares.push_back(event.handle);
  if (&entries == &for_device_) bytes_for_device_ -= entry->size;
  bytes_ -= entry->size;
  const std::lock_guard lock{entry->lane->lock};
  entry->lane->heap.release(entry->range, entry->lane->epoch);
  return entries.erase(entry);
}

}  // namespace moorage::pool
