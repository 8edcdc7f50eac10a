#include <nlohmann/json.hpp>

#include "front/cli/doctor_report.hpp"

namespace moorage::cli {
namespace {

using Json = nlohmann::ordered_json;

template <typename Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json{};
}

Json frames_json(const std::vector<Frame>& frames) {
  Json list = Json::array();
  for (const Frame& frame : frames) {
    list.push_back({{"file", frame.file}, {"line", frame.line}, {"function", frame.function}});
  }
  return list;
}

Json site_json(const Site& site) {
  const Frame* user = site.user_frame();
  const Frame* package = site.package_frame();
  return {{"file", user != nullptr ? Json(user->file) : Json{}},
          {"line", user != nullptr ? Json(user->line) : Json{}},
          {"source", site.source},
          {"package", package != nullptr ? Json(package_of(*package)) : Json{}},
          {"library", site.library},
          {"imports", frames_json(site.imports())},
          {"stack", frames_json(site.frames)}};
}

Json process_json(const status::Process& process) {
  Json contexts = Json::array();
  for (const status::DeviceUse& use : process.devices) {
    contexts.push_back({{"uuid", use.uuid},
                        {"ordinal", use.ordinal},
                        {"peer", use.peer},
                        {"refused", use.refused},
                        {"site", site_json(use.site)}});
  }
  return {{"pid", process.pid},
          {"rank", or_null(process.rank)},
          {"command", process.command},
          {"visible_devices", or_null(process.visible)},
          {"started", process.start ? site_json(*process.start) : Json{}},
          {"contexts", contexts}};
}

Json finding_json(const status::Finding& finding, const status::DeviceNames& names) {
  Json pids = Json::array();
  for (const status::Process& process : finding.processes) pids.push_back(process.pid);
  return {{"kind", status::name_of(finding.kind)},
          {"summary", status::summary_of(finding, names)},
          {"pids", pids},
          {"devices", finding.devices},
          {"site", site_json(finding.site)},
          {"cost", status::cost_of(finding)},
          {"fix", status::fix_for(finding)}};
}

/// File names and arguments need not be UTF-8.
std::string dumped(const Json& json) {
  return json.dump(2, ' ', true, Json::error_handler_t::replace) + '\n';
}

}  // namespace

std::string report_json(const Examination& examination, const status::DeviceNames& names,
                        bool simulated) {
  Json processes = Json::array();
  for (const auto& process : examination.processes) processes.push_back(process_json(process));
  Json findings = Json::array();
  for (const auto& finding : examination.findings) findings.push_back(finding_json(finding, names));
  return dumped({{"verdict", examination.verdict()},
                 {"simulated", simulated},
                 {"command_status", examination.status},
                 {"processes", processes},
                 {"findings", findings},
                 {"unknown", examination.unknown}});
}

std::string report_json(const doctor::MachineChecks& machine) {
  Json checks = Json::array();
  for (const doctor::Check& check : machine.checks) {
    checks.push_back(
        {{"topic", check.topic}, {"level", name_of(check.level)}, {"text", check.text}});
  }
  return dumped({{"machine", machine.name}, {"simulated", machine.simulated}, {"checks", checks}});
}

}  // namespace moorage::cli
