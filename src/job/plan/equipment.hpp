#pragma once

#include "job/machine/visibility.hpp"
#include "job/plan/seating.hpp"

// The steps that every kind of plan takes once its workers have their devices.

namespace moorage {

[[nodiscard]] Plan empty_plan(const Survey& survey, const Visibility& selected);

/// Warns of options that others leave without effect.
void warn_of_idle_options(Plan& plan, const Request& request);
/// Sets the MOORAGE_ variables of a worker that has its devices and pool.
void set_runtime_variables(Worker& worker, const Request& request);

/// Fills in each worker's pool, network cards and MOORAGE_ variables. With `only`, a local rank,
/// the other workers are there just to take up their share.
void equip_workers(Plan& plan, const Survey& survey, const Request& request, const Shape& shape,
                   std::optional<unsigned> only = {});

/// Sets what torchrun would. `master` is the address to use if nobody has chosen one.
void set_rank_variables(Plan& plan, const Environment& inherited, const Request& request,
                        const Shape& shape, std::optional<std::string> master);

/// Sets the thread counts, and the ranks in a layout.
void finish_plan(Plan& plan, const Environment& inherited, const Request& request);

}  // namespace moorage
