#pragma once

#include "job/launch/job.hpp"

namespace moorage {

struct Outcome {
  /// The first failed worker's own, 128 + N if signal N ended it, or 1 for any other failure.
  int status = 0;
  std::optional<unsigned> failed_rank;
  std::string cause;  ///< Empty on success.
  /// The signal that asked this process to stop, or 0.
  int stop_signal = 0;
};

/// Runs the job to its end; when this returns or throws, none of its processes is left.
/// Throws `CommandError` or `RequestError` before starting any.
[[nodiscard]] Outcome supervise(Job job);

}  // namespace moorage
