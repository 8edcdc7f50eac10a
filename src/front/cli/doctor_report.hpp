#pragma once

#include <string>

#include "front/doctor/machine_checks.hpp"
#include "job/launch/examination.hpp"
#include "records/wording.hpp"

// What `moorage doctor` prints.

namespace moorage::cli {

[[nodiscard]] std::string report_text(const Examination& examination,
                                      const status::DeviceNames& names, bool simulated);
[[nodiscard]] std::string report_json(const Examination& examination,
                                      const status::DeviceNames& names, bool simulated);

[[nodiscard]] std::string report_text(const doctor::MachineChecks& machine);
[[nodiscard]] std::string report_json(const doctor::MachineChecks& machine);

}  // namespace moorage::cli
