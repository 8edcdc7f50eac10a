#pragma once

#include <string>
#include <vector>

#include "job/launch/process.hpp"
#include "records/findings.hpp"

namespace moorage {

/// What the guard saw of one command and its descendants.
struct Examination {
  int status = 0;  ///< The command's, as a shell gives it.
  std::uint64_t programs_watched = 0;
  std::vector<status::Process> processes;  ///< Those that called CUDA.
  std::vector<status::Finding> findings;
  std::vector<std::string> unknown;  ///< What it could not see, in words safe for a terminal.

  /// "findings", "unknown" or "clean".
  [[nodiscard]] std::string_view verdict() const {
    return !findings.empty() ? "findings" : !unknown.empty() ? "unknown" : "clean";
  }
};

struct ExaminationOptions {
  std::uint64_t workers_per_gpu = 1;
  bool stdout_to_stderr = false;
};

/// Runs the command to its end with the guard preloaded, passing on the signals that ask it to
/// stop. This process must have one thread. Throws `CommandError` or `Error`.
[[nodiscard]] Examination examine(const Command& command, const ExaminationOptions& options);

}  // namespace moorage
