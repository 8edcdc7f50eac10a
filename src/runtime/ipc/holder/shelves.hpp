#pragma once

#include <map>
#include <vector>

#include "runtime/ipc/notes.hpp"

namespace moorage::peers {

/// Keeps batches of descriptors, even more than the hard limit on open files allows one process.
/// What does not fit goes to a *shelf*: a forked child, which ends when this process does.
class Shelves {
 public:
  using BatchId = std::uint64_t;

  /// Raises the soft limit on open files to the hard one.
  Shelves();

  /// Nothing if there is no room.
  [[nodiscard]] std::optional<BatchId> put(Delivery batch);
  /// Sends a batch as it was put. False if that failed.
  [[nodiscard]] bool send(BatchId id, int socket);
  void drop(BatchId id);

 private:
  struct Shelf {
    Descriptor socket;
    std::size_t descriptors = 0;
  };
  struct Shelved {
    std::size_t shelf = 0;
    std::size_t descriptors = 0;
  };

  [[nodiscard]] bool add_shelf();

  std::size_t limit_ = 0;  ///< On open files.
  BatchId last_id_ = 0;
  std::map<BatchId, Delivery> own_;
  std::size_t own_descriptors_ = 0;
  std::vector<Shelf> shelves_;
  std::map<BatchId, Shelved> shelved_;
};

}  // namespace moorage::peers
