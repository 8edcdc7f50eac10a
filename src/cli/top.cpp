#include <algorithm>
#include <cstdio>
#include <map>

#include "base/error.hpp"
#include "cli/command.hpp"
#include "cli/full_screen.hpp"
#include "discover/survey.hpp"
#include "machine/machine_file.hpp"
#include "status/directory.hpp"

namespace moorage::cli {
namespace {

using namespace std::chrono_literals;

/// Looks at each machine once: this host, and those that workers simulate.
class GpuLabels {
 public:
  std::string of(const std::string& uuid, const status::Process& process) {
    const auto [devices, is_new] = machines_.try_emplace(process.machine);
    try {
      if (is_new) {
        devices->second = devices_of(process.machine.empty() ? survey(Detail::launch).inventory
                                                             : load_machine(process.machine));
      }
    } catch (const Error&) {
      return "";  // The driver is in trouble or the machine file has gone; the figures still stand.
    }
    for (const Device& device : devices->second) {
      if (status::same_device(device.uuid(), uuid)) return device.label();
    }
    return "";
  }

 private:
  std::map<std::string, std::vector<Device>> machines_;
};

view::Snapshot look(GpuLabels& labels) {
  std::vector<status::Process> pools =
      status::read_processes(status::pools_folder(status::state_directory()));
  std::erase_if(pools, [](const status::Process& process) { return !process.alive; });
  view::Snapshot snapshot = view::join_records(status::living_workers(), pools);
  for (view::LiveWorker& worker : snapshot.workers) {
    worker.gpu = labels.of(worker.uuid, worker.process);
  }
  for (const status::Finding& finding : snapshot.findings) {
    for (const std::string& uuid : finding.devices) {
      const std::string label = labels.of(uuid, finding.processes.front());
      if (!label.empty()) snapshot.names[uuid] = "GPU " + label;
    }
  }
  return snapshot;
}

int show_workers(const Arguments& arguments) {
  const bool json = arguments.has("json");
  const bool prometheus = arguments.has("prometheus");
  if (json && prometheus) throw RequestError{"--json and --prometheus are two forms; choose one"};
  GpuLabels labels;
  view::Snapshot snapshot = look(labels);
  if (json || prometheus || !FullScreen::is_possible()) {
    const std::string text = json         ? view::as_json(snapshot)
                             : prometheus ? view::as_prometheus(snapshot)
                                          : view::as_table(snapshot, {});
    std::fputs(text.c_str(), stdout);
    return 0;
  }
  for (FullScreen terminal;; snapshot = look(labels)) {
    FullScreen::show(view::as_table(snapshot, FullScreen::screen()));
    if (const auto status = terminal.wait(1s)) return *status;
  }
}

}  // namespace

Subcommand top_command() {
  return {.name = "top",
          .summary = "Show your workers' memory by library, live; q quits",
          .example = "moorage top",
          .flags = {json_flag, {"prometheus", "", "Print Prometheus's text format"}},
          .run = show_workers};
}

}  // namespace moorage::cli
