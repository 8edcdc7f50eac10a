#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "base/descriptor.hpp"
#include "memory/pool/pool.hpp"
#include "runtime/ipc/messages.hpp"

namespace moorage::peers {

/// The pages that this process offers to others, and the thread that serves them. Thread-safe.
class Offers {
 public:
  /// Starts the thread. The object is never destroyed.
  [[nodiscard]] static Offers& get();
  /// Null until the first `get`, and in a forked child.
  [[nodiscard]] static Offers* find();

  [[nodiscard]] const Secret& name() const { return name_; }

  /// Offers the pages of a pinned region. The ticket is good until the pin is forgotten, and is the
  /// same each time.
  [[nodiscard]] Ticket add(pool::PinId pin, const pool::Region& region, pool::BlockPages pages);
  /// What all the pins in the same pages as this one have in common.
  [[nodiscard]] moorage_pages pages_of(pool::PinId pin);
  void forget(pool::PinId pin);
  void forget_all_of(const pool::Pool& owner);
  /// For exit, when the driver may be gone.
  void stop() { is_serving_ = false; }

 private:
  /// Neighbouring pages. They stay where they are, because a pinned region has a part of each.
  struct Run {
    pool::Pool* owner = nullptr;
    Ticket ticket;
    std::vector<gpu::PageHandle> handles;
    std::size_t pins = 0;
    bool was_asked_to_keep = false;
    /// Empty, or one for each page, for processes that take them by their numbers.
    std::vector<Descriptor> kept;
    std::vector<int> numbers;
  };
  using Runs = std::map<std::pair<std::uint64_t, std::uint64_t>, Run>;  ///< By start and end.
  struct Grant {
    Runs::iterator run;
    Secret token;
  };

  Offers();
  void serve();
  void answer(int peer);
  /// False when there is no more to send.
  bool send_pages(int peer, const Request& request, std::size_t& next_page);
  void leave_to_parent();

  // These two need the mutex.
  void drop(const Grant& grant);
  static void keep_descriptors(Run& run);

  const Secret name_;
  std::atomic<bool> is_serving_{true};
  Descriptor listener_;

  /// A pool's mutex may be held, and nothing is locked under it. A page's handle is used only under
  /// it, so that the block cannot be freed and its pages released meanwhile.
  std::mutex mutex_;
  Descriptor spare_;  ///< Given up to answer a peer when the program has taken all the others.
  Runs runs_;
  std::uint64_t last_run_ = 0;
  std::map<pool::PinId, Grant> grants_;
  std::map<Secret, Run*> by_token_;
};

}  // namespace moorage::peers
