#pragma once

#include <sys/types.h>

#include <optional>

#include "job/launch/keeper_orders.hpp"
#include "job/launch/pipe.hpp"

namespace moorage {

/// The launcher's handle on the keeper, the process that holds one attempt's workers
/// (keeper_main.cpp). Destroying it kills whatever is left of them.
class Keeper {
 public:
  /// Starts the keeper, which starts the workers. Throws `Error`.
  explicit Keeper(KeeperOrders orders);
  Keeper(const Keeper&) = delete;
  Keeper& operator=(const Keeper&) = delete;
  ~Keeper();

  void signal(int signal, Audience audience = Audience::descendants) const;

  /// Readable when `next_exit` has news.
  [[nodiscard]] int descriptor() const { return exits_.reader.get(); }
  /// Never blocks.
  [[nodiscard]] std::optional<WorkerExit> next_exit();
  /// True once `next_exit` has found that no descendant is left.
  [[nodiscard]] bool finished() const { return finished_; }
  /// Stops waiting for processes that even KILL does not end. The keeper goes on trying.
  void abandon() { finished_ = abandoned_ = true; }

 private:
  // We keep the reading end too, so that a request to a keeper that has gone raises no SIGPIPE.
  Pipe requests_{Pipe::Reading::blocks};
  Pipe exits_{Pipe::Reading::never_blocks};
  pid_t pid_ = 0;
  bool finished_ = false;
  bool abandoned_ = false;
};

}  // namespace moorage
