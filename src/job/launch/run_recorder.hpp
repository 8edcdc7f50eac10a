#pragma once

#include <memory>

#include "job/launch/observer.hpp"
#include "job/launch/process.hpp"
#include "job/plan/plan.hpp"

namespace moorage {

/// Keeps a job's plan, findings and end in a new run directory under the log directory, and tells
/// the workers to add their timelines. Null if there is no log directory.
[[nodiscard]] std::unique_ptr<Observer> run_recorder(const Plan& plan, const Command& command,
                                                     const Supervision& supervision);

/// Makes a run directory for a process that has no supervisor, and returns the variables that send
/// its timeline there. Throws `RequestError`.
[[nodiscard]] EnvironmentChanges record_this_process(const Plan& plan,
                                                     const Supervision& supervision);

}  // namespace moorage
