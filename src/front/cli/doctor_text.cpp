#include <fmt/core.h>

#include "base/text.hpp"
#include "front/cli/doctor_report.hpp"

namespace moorage::cli {
namespace {

std::string counted(std::size_t count, std::string_view thing, std::string_view plural = "s") {
  return fmt::format("{} {}{}", count, thing, count == 1 ? "" : plural);
}

std::string process_text(const status::Process& process, const status::DeviceNames& names) {
  std::string text = fmt::format("pid {}{}: {}\n", process.pid,
                                 process.rank ? fmt::format(", rank {}", *process.rank) : "",
                                 printable(process.command));
  const Site* last = nullptr;
  const auto add = [&](const std::string& event, const Site& site) {
    const bool same = last != nullptr && !site.frames.empty() && site.frames == last->frames;
    text += fmt::format("  {}{}\n{}", event, same ? ", at the same line" : "",
                        same ? "" : status::site_text(site, "    "));
    last = &site;
  };
  if (process.fork) {
    add("was forked after CUDA started", *process.fork);
  } else if (process.start) {
    add(fmt::format("started CUDA with CUDA_VISIBLE_DEVICES {}",
                    process.visible ? quote(*process.visible) : "unset"),
        *process.start);
  }
  for (const status::DeviceUse& use : process.devices) {
    add(fmt::format("{} a {}context on {}", use.refused ? "was refused" : "opened",
                    use.peer ? "peer " : "", status::device_text(use.uuid, names)),
        use.site);
  }
  return text;
}

}  // namespace

std::string report_text(const Examination& examination, const status::DeviceNames& names,
                        bool simulated) {
  std::string text = fmt::format("moorage: watched {}{}; {} called CUDA\n",
                                 counted(examination.programs_watched, "program"),
                                 simulated ? " on a simulated machine" : "",
                                 counted(examination.processes.size(), "process", "es"));
  for (const status::Process& process : examination.processes) text += process_text(process, names);
  for (const status::Finding& finding : examination.findings) {
    text += "moorage: " + status::describe(finding, names);
  }
  for (const std::string& spot : examination.unknown) text += "moorage: unknown: " + spot + '\n';
  if (examination.status != 0) {
    text += fmt::format("moorage: the command ended with status {}\n", examination.status);
  }
  return text + fmt::format("moorage: verdict: {}\n",
                            examination.findings.empty()
                                ? std::string{examination.verdict()}
                                : counted(examination.findings.size(), "finding"));
}

std::string report_text(const doctor::MachineChecks& machine) {
  std::string text =
      fmt::format("{}{}\n", printable(machine.name), machine.simulated ? " (simulated)" : "");
  for (const doctor::Check& check : machine.checks) {
    text +=
        fmt::format("  {:9}{:11}{}\n", name_of(check.level), check.topic, printable(check.text));
  }
  return text + (machine.problems() == 0 ? "no problems" : counted(machine.problems(), "problem")) +
         '\n';
}

}  // namespace moorage::cli
