#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <vector>

#include "pool/device.hpp"
#include "pool/lane.hpp"

namespace moorage::pool {

/// Freed blocks that streams other than their lane's may still use. Each returns to its lane when
/// those have finished. Every call needs a Device::Scope, and no lane locked.
class WaitingRoom {
 public:
  WaitingRoom() = default;
  WaitingRoom(const WaitingRoom&) = delete;
  WaitingRoom& operator=(const WaitingRoom&) = delete;
  ~WaitingRoom();

  /// A block that cannot be tied to an event on each of `streams` waits for `synchronize`.
  void admit(Lane& lane, Range* range, const std::vector<DeviceStream>& streams);

  /// Returns finished blocks to their lanes; true if there were any. It blocks only if `waits` is
  /// given. Needs the pool's mutex.
  bool collect(std::atomic<std::uint64_t>* waits);

  /// Waits for the current device and any other that has used its blocks, then returns all that
  /// were waiting. Needs the pool's mutex.
  void synchronize();

  /// The whole pages in waiting blocks that will return to a stream's main lane. Needs the
  /// pool's mutex.
  [[nodiscard]] std::uint64_t page_bytes(std::uint64_t page_size);
  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }
  [[nodiscard]] std::uint64_t bytes_waiting_for_device() const { return bytes_for_device_; }

 private:
  /// An event can be recorded only on streams of the device that made it.
  struct EventSource {
    explicit EventSource(int ordinal) : device{ordinal} {}
    Device device;
    std::vector<CUevent> spares;
  };
  struct Event {
    CUevent handle;
    EventSource* source;
  };
  struct Entry {
    Lane* lane;
    Range* range;
    std::uint64_t size;
    std::uint64_t number;
    std::vector<Event> events;
  };
  using Entries = std::list<Entry>;

  [[nodiscard]] bool record(Entry& entry, DeviceStream user);
  Entries::iterator let_go(Entries& entries, Entries::iterator entry);

  std::mutex mutex_;  ///< After the pool's mutex, before a lane's lock. Never held while blocking.
  Entries for_events_;
  Entries for_device_;
  std::map<int, EventSource> sources_;  ///< By CUDA ordinal; never shrinks.
  std::uint64_t admissions_ = 0;
  std::atomic<std::uint64_t> bytes_{0};
  std::atomic<std::uint64_t> bytes_for_device_{0};
};

}  // namespace moorage::pool
