#include <fmt/core.h>

#include <algorithm>

#include "base/bytes.hpp"
#include "base/text.hpp"
#include "cli/command.hpp"
#include "cli/printing.hpp"
#include "discover/survey.hpp"
#include "machine/machine_file.hpp"
#include "plan/selection.hpp"

namespace moorage::cli {
namespace {

Row describe(const Device& device, const Inventory& inventory, bool usable) {
  const Gpu& gpu = device.gpu;
  const auto bytes = device.memory_bytes();
  return {device.label(),
          gpu.model + (device.slice ? " MIG " + device.slice->profile : ""),
          bytes                      ? format_bytes(*bytes)
          : gpu.shares_host_memory() ? "the host's"
                                     : "unknown",
          gpu.numa_node ? std::to_string(*gpu.numa_node) : "unknown",
          gpu.cpus ? gpu.cpus->str() : "unknown",
          join(nearest_nics(inventory, gpu), ","),
          gpu.vendor == Vendor::nvidia ? std::string{name_of(gpu.addressing)} : "",
          device.uuid(),
          usable ? "" : "hidden"};
}

int show_devices(const Arguments& arguments) {
  const Survey found = survey(Detail::full, arguments.value("machine"));
  const Inventory& inventory = found.inventory;
  const Visibility usable = usable_devices(inventory, found.constraints.environment);
  warn(found.warnings);
  warn(usable.warnings);
  if (inventory.gpus.empty()) say(no_gpu_message(found));
  if (arguments.has("json")) {
    fmt::print("{}\n", to_json(inventory));
    return 0;
  }

  const std::vector<Device> devices = devices_of(inventory);
  fmt::print("{}{}: devices {}, NUMA nodes {}, CPUs {}", inventory.name,
             inventory.simulated ? " (simulated)" : "", devices.size(), inventory.numa_nodes.size(),
             inventory.cpus.str());
  if (found.constraints.cpus != inventory.cpus)
    fmt::print(" ({} allowed)", found.constraints.cpus.str());
  fmt::print("\n");
  std::vector<Row> rows{
      {"GPU", "MODEL", "MEMORY", "NODE", "CPUS", "NICS", "HMM/ATS", "UUID", "NOTE"}};
  for (const Device& device : devices) {
    rows.push_back(describe(device, inventory, std::ranges::count(usable.devices, device) > 0));
  }
  if (!devices.empty()) fmt::print("{}", format_table(rows));
  return 0;
}

}  // namespace

Subcommand devices_command() {
  return {.name = "devices",
          .summary = "List the GPUs and MIG slices, with the CPUs and network cards near each",
          .example = "moorage devices --machine dgx-a100-mig-mixed",
          .flags = {machine_flag, {"json", "", "Print the whole machine as a machine file"}},
          .run = show_devices};
}

}  // namespace moorage::cli
