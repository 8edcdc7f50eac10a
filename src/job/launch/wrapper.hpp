#pragma once

#include "job/launch/process.hpp"
#include "job/plan/plan.hpp"

namespace moorage {

/// Runs `command` by a plan of `plan_wrapped`, and returns its exit status. This process becomes
/// the command, unless it must stay to record the run or to fail it for a finding; even then it
/// does not return if a signal ends the command. Throws `CommandError` or `Error`.
[[nodiscard]] int run_wrapped(const Command& command, const Plan& plan, const Request& request,
                              std::string argv0);

}  // namespace moorage
