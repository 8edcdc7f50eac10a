#pragma once

#include "job/launch/process.hpp"
#include "job/torchrun/settings.hpp"

// The user's own torchrun and Python.

namespace moorage::torchrun {

/// The path of the `moorage` command that is running.
[[nodiscard]] std::string this_program();

/// The torchrun that the command line would have run without moorage in front, or else the one
/// beside moorage.
[[nodiscard]] std::optional<std::string> installed_torchrun(const Environment& environment);

/// What torchrun would run for `script`, before it fills in ${local_rank} in the arguments.
[[nodiscard]] Command worker_command(ScriptKind kind, const Command& script,
                                     const Environment& environment);

}  // namespace moorage::torchrun
