#pragma once

#include <memory>

#include "job/launch/observer.hpp"
#include "job/plan/plan.hpp"

namespace moorage {

/// Reads what the workers' guards publish, prints each finding once, and fails the job for those
/// that call for it. Null if the plan's guard is off.
[[nodiscard]] std::unique_ptr<Observer> guard_observer(const Plan& plan);

}  // namespace moorage
