#pragma once

#include <atomic>
#include <deque>
#include <list>
#include <map>
#include <tuple>
#include <vector>

#include "base/mutex.hpp"
#include "memory/pool/order/reuse_rule.hpp"

namespace moorage::pool {

/// Freed blocks that streams other than their lane's may still use. Each returns to its lane when
/// its obstacles have finished. Thread-safe.
///
/// A stream's events finish in order, so each stream has a queue, and only its head is looked at.
class WaitingRoom {
 public:
  WaitingRoom(const gpu::Device& device, gpu::Fences& fences) : device_{device}, fences_{fences} {}

  /// A block that cannot be tied to an event on each stream waits for the whole device instead, so
  /// this does not fail if the driver does.
  void admit(Lane& lane, Range* range, Extent extent, const ReuseRule::Obstacles& obstacles);
  /// A block for a library, out of one that it freed on the same stream after losing the lane.
  [[nodiscard]] Grant take_back(const LaneKey& heir, const Order& order);

  /// Returns finished blocks to their lanes. Needs a Device::Scope, as does the next.
  void collect();
  /// Waits for the streams of the blocks that are here now. True if it had to.
  bool wait_for_streams();

  /// The whole pages of the blocks whose lanes are in no open arena. Needs the pool's mutex.
  [[nodiscard]] std::vector<Extent> pages(std::uint64_t page_bytes);
  /// The newest epoch in which a block that is here was freed, or `none`.
  [[nodiscard]] Epoch newest();
  /// The same, among those that wait for the whole device.
  [[nodiscard]] Epoch newest_for_device();
  [[nodiscard]] std::size_t blocks_for_device();
  /// Of the blocks that were freed in a stream's order, and wait only for streams.
  [[nodiscard]] std::uint64_t bytes_in_order() const { return bytes_in_order_; }
  /// Of the blocks that were freed by the driver's calls, and wait for the whole device.
  [[nodiscard]] std::uint64_t bytes_owed() const { return bytes_owed_; }
  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }
  [[nodiscard]] std::uint64_t bytes_for_device() const { return bytes_for_device_; }

 private:
  struct Entry {
    Lane* lane;
    Range* range;
    Extent extent;
    Epoch epoch;
    std::size_t events_left = 0;
    bool has_lost_an_event = false;
    Users users = Users::any;
    bool will_be_unused = false;  ///< Its events cover its own stream's work too.
    bool is_owed = false;
    std::optional<LaneKey> heir;
  };
  using Entries = std::list<Entry>;
  /// An heir, a size and an address.
  using Bequest = std::tuple<LaneKey, std::uint64_t, std::uint64_t>;
  struct Mark {
    std::shared_ptr<gpu::Event> event;
    Entries::iterator entry;
  };

  /// One for each stream, or none.
  [[nodiscard]] std::vector<std::shared_ptr<gpu::Event>> record(
      const std::vector<gpu::DeviceStream>& streams);
  void collect(std::deque<Mark>& queue);
  /// These two keep `bytes_`, `bytes_owed_`, `large_` and `bequests_`.
  void list(Entries::iterator entry);
  void unlist(Entries::iterator entry);
  void let_go(Entries& entries, Entries::iterator entry);

  const gpu::Device& device_;
  gpu::Fences& fences_;
  Mutex<Rank::waiting_room> mutex_;  ///< Never held while waiting for the GPU.
  Entries for_streams_;              ///< Both oldest first.
  Entries for_device_;
  std::map<gpu::DeviceStream, std::deque<Mark>> queues_;
  std::map<std::uint64_t, const Entry*> large_;  ///< Those that can hold a page, by address.
  std::map<Bequest, Entries::iterator> bequests_;
  std::atomic<std::uint64_t> bytes_{0};
  std::atomic<std::uint64_t> bytes_owed_{0};
  std::atomic<std::uint64_t> bytes_for_device_{0};
  std::atomic<std::uint64_t> bytes_in_order_{0};
};

}  // namespace moorage::pool
