#pragma once

#include "job/torchrun/command_line.hpp"

namespace moorage::torchrun {

/// Runs the job, itself or through the installed torchrun, and returns torchrun's exit status for
/// it. With --as-worker, becomes one of that torchrun's workers. Throws `Error`.
[[nodiscard]] int launch(const CommandLine& line);

}  // namespace moorage::torchrun
