#pragma once

#include <memory>

#include "job/launch/job.hpp"

namespace moorage {

/// Where `moorage run` sends its workers' output: tagged by rank if there are several, and also
/// into `log_dir` unless that is empty.
[[nodiscard]] std::unique_ptr<Attempts> rank_logs(std::string log_dir);

}  // namespace moorage
