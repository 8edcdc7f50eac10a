#include <fmt/core.h>

#include <algorithm>

#include "base/text.hpp"
#include "front/cli/command.hpp"
#include "front/cli/doctor_report.hpp"
#include "front/cli/origins.hpp"
#include "job/machine/discover/nvidia.hpp"
#include "job/machine/machine_file.hpp"

namespace moorage::cli {
namespace {

constexpr Flag kSharingFlag{"workers-per-gpu", "K",
                            "CMD puts up to K workers on a GPU on purpose [1]"};

std::uint64_t workers_per_gpu(const Arguments& arguments) {
  const std::string text = arguments.value(kSharingFlag.name).value_or("1");
  const std::uint64_t count = parse_unsigned(trim(text)).value_or(0);
  if (count == 0) {
    throw RequestError{
        fmt::format("--{} {}: give a whole number from 1", kSharingFlag.name, quote(text))};
  }
  return count;
}

/// The numbers that `moorage devices` shows. Findings do not depend on NVML; only these names do.
status::DeviceNames device_names(const Examination& examination) {
  status::DeviceNames names;
  if (examination.processes.empty()) return names;
  Inventory inventory;
  try {
    find_nvidia_gpus(inventory);
  } catch (const Error&) {
    return names;
  }
  for (const Device& device : devices_of(inventory)) names[device.uuid()] = "GPU " + device.label();
  return names;
}

int examine_command(const Arguments& arguments) {
  const bool json = arguments.has("json");
  const Examination examination = examine(
      arguments.command, {.workers_per_gpu = workers_per_gpu(arguments), .stdout_to_stderr = json});
  const status::DeviceNames names = device_names(examination);
  const bool simulated = std::getenv(kSimulateVariable) != nullptr ||
                         std::ranges::any_of(examination.processes, &status::Process::simulated);
  if (json) {
    fmt::print("{}", report_json(examination, names, simulated));
  } else {
    // Standard output is the command's.
    fmt::print(stderr, "{}", report_text(examination, names, simulated));
  }
  return examination.findings.empty() ? examination.status : 1;
}

int run_doctor(const Arguments& arguments) {
  if (!arguments.command.empty()) {
    if (!arguments.has("commons")) return examine_command(arguments);
    throw RequestError{"--commons is checked with the machine, so leave out the command"};
  }
  if (arguments.has(kSharingFlag.name)) {
    throw RequestError{fmt::format("--{} needs a command to watch, after --", kSharingFlag.name)};
  }
  const doctor::MachineChecks machine = doctor::check_machine(commons_of(arguments));
  fmt::print("{}", arguments.has("json") ? report_json(machine) : report_text(machine));
  return machine.problems() == 0 ? 0 : 1;
}

}  // namespace

Subcommand doctor_command() {
  return {.name = "doctor",
          .summary = "Check this machine, or watch where any program starts CUDA",
          .example = "moorage doctor -- torchrun --nproc-per-node 8 train.py",
          .flags = {{"json", "", "Print JSON; CMD's standard output then goes to standard error"},
                    kSharingFlag,
                    {"commons", "DIR", "Also check this folder for --commons"}},
          .command = TakesCommand::optional,
          .run = run_doctor};
}

}  // namespace moorage::cli
