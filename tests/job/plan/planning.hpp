#pragma once

#include <gmock/gmock.h>

#include "base/error.hpp"
#include "base/text.hpp"
#include "job/machine/machine_file.hpp"
#include "job/plan/plan.hpp"
#include "job/plan/selection.hpp"

namespace moorage {

inline Survey machine(std::string_view name, Environment environment = {}) {
  const Inventory inventory = load_machine(name);
  return {inventory, whole_machine(inventory, std::move(environment))};
}

inline Plan planned(const Survey& survey, const OptionValues& options = {}) {
  return plan_workers(survey, parse_request(options));
}

/// The message that refuses the request.
inline std::string refusal(const Survey& survey, const OptionValues& options) {
  try {
    (void)planned(survey, options);
  } catch (const RequestError& error) {
    return error.what();
  }
  return "accepted";
}

/// One value for each worker, with spaces between.
template <typename Value>
std::string each(const Plan& plan, Value value) {
  std::vector<std::string> values;
  values.reserve(plan.workers.size());
  for (const Worker& worker : plan.workers) values.push_back(value(worker));
  return join(values, " ");
}

inline std::string gpus(const Plan& plan) {
  return each(plan,
              [](const Worker& worker) { return join(split_list(labels(worker.devices)), ","); });
}
inline std::string cpus(const Plan& plan) {
  return each(plan, [](const Worker& worker) { return worker.cpus.str(); });
}
inline std::string variable(const Plan& plan, const std::string& name) {
  return each(plan, [&](const Worker& worker) {
    return worker.env.contains(name) ? worker.env.at(name).value_or("removed") : "inherited";
  });
}

}  // namespace moorage
