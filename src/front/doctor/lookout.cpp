#include "front/doctor/lookout.hpp"

#include "base/error.hpp"
#include "front/doctor/gpu_use.hpp"
#include "job/machine/discover/survey.hpp"
#include "job/machine/machine_file.hpp"
#include "records/directory.hpp"
#include "records/process_ids.hpp"

namespace moorage::doctor {

Lookout::Lookout() {
  std::vector<Device>& devices = machines_[""];
  try {
    const Inventory inventory = survey(Detail::launch).inventory;
    simulated_ = inventory.simulated;
    devices = devices_of(inventory);
  } catch (const Error&) {
    return;  // The driver is in trouble; the workers' own figures still stand.
  }
}

std::string Lookout::label_of(const std::string& uuid, const status::Process& process) {
  const auto [devices, is_new] = machines_.try_emplace(process.machine);
  try {
    if (is_new) devices->second = devices_of(load_machine(process.machine));
  } catch (const Error&) {
    return "";  // The machine file has gone.
  }
  for (const Device& device : devices->second) {
    if (status::same_device(device.uuid(), uuid)) return device.label();
  }
  return "";
}

view::Snapshot Lookout::look(std::vector<view::MemberPool> members) {
  std::vector<status::Process> pools =
      status::read_processes(status::pools_folder(status::state_directory()));
  std::erase_if(pools, [](const status::Process& process) { return !process.alive; });
  std::vector<status::Process> guards = status::living_workers();
  status::Renumbering renumbering;
  for (status::Process& process : pools) renumbering.apply(process);
  for (status::Process& process : guards) renumbering.apply(process);
  view::Snapshot snapshot = view::join_records(guards, pools);
  for (view::LiveWorker& worker : snapshot.workers) {
    worker.gpu = label_of(worker.uuid, worker.process);
  }
  snapshot.members = std::move(members);
  for (view::MemberPool& pool : snapshot.members) pool.gpu = label_of(pool.uuid, {});
  for (const status::Finding& finding : snapshot.findings) {
    for (const std::string& uuid : finding.devices) {
      const std::string label = label_of(uuid, finding.processes.front());
      if (!label.empty()) snapshot.names[uuid] = "GPU " + label;
    }
  }
  for (const Device& device : machines_[""]) {
    view::add_gpu(snapshot, look_at(device, simulated_));
  }
  return snapshot;
}

}  // namespace moorage::doctor
