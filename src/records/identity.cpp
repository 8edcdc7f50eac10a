#include "records/identity.hpp"

#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "base/files.hpp"
#include "base/text.hpp"
#include "records/process_ids.hpp"

namespace moorage::status {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::string{trim(value)} : "";
}

std::optional<std::uint64_t> first_number(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const auto number = parse_unsigned(variable(name))) return number;
  }
  return {};
}

/// Slurm numbers the one task of a batch script too, but that is not a worker.
bool is_slurm_task() { return first_number({"SLURM_STEP_NUM_TASKS"}) > 1U; }

/// A number from /proc/PID/stat, counted as proc(5) does; or 0.
std::uint64_t stat_field(std::uint64_t pid, std::size_t number) {
  const std::string text =
      read_regular_file("/proc/" + std::to_string(pid) + "/stat", 4096).value_or("");
  // The second field is a name in brackets, which may hold anything.
  const auto fields = split(std::string_view{text}.substr(text.rfind(')') + 1), ' ');
  return number - 2 < fields.size() ? parse_unsigned(fields[number - 2]).value_or(0) : 0;
}

std::string own_command() {
  std::string command = read_regular_file("/proc/self/cmdline", 200).value_or("");
  std::ranges::replace(command, '\0', ' ');
  return std::string{trim(command)};
}

}  // namespace

std::string job_name() {
  for (const char* name : {kJobVariable, "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}) {
    if (!variable(name).empty()) return variable(name);
  }
  if (is_slurm_task()) return "slurm-" + variable("SLURM_JOB_ID") + '.' + variable("SLURM_STEP_ID");
  constexpr std::size_t kStartTimeField = 22;
  const auto parent = static_cast<std::uint64_t>(getppid());
  return "parent-" + std::to_string(parent) + '.' +
         std::to_string(stat_field(parent, kStartTimeField));
}

std::string own_cpus() {
  constexpr std::string_view kLabel = "Cpus_allowed_list:";
  const std::string text = read_regular_file("/proc/self/status", 1 << 20).value_or("");
  for (const std::string_view line : split(text, '\n')) {
    if (line.starts_with(kLabel)) return std::string{trim(line.substr(kLabel.size()))};
  }
  return "";
}

std::vector<std::string> assigned_devices() {
  const std::string first = variable("MOORAGE_DEVICE_UUID");
  if (!is_device_uuid(first)) return {};
  const std::vector<std::string> all = split_list(variable("MOORAGE_DEVICE_UUIDS"));
  // A list that starts with another device was left by an earlier placement.
  return !all.empty() && all.front() == first ? all : std::vector{first};
}

bool is_own_device(const Process& process, std::string_view uuid) {
  return same_device(uuid, process.assigned_uuid) ||
         std::ranges::any_of(process.assigned_uuids,
                             [&](const std::string& own) { return same_device(uuid, own); });
}

std::string variable_for_device(const char* name, std::string_view digits) {
  std::string own = std::string{name} + '_' + std::string{digits};
  std::ranges::replace(own, '-', '_');
  return !variable(own.c_str()).empty() && variable("MOORAGE_DEVICE_UUID").empty() ? own : name;
}

std::uint64_t workers_per_gpu() {
  return std::max<std::uint64_t>(1, first_number({"MOORAGE_WORKERS_PER_GPU"}).value_or(1));
}

Process identify_self() {
  utsname system{};
  uname(&system);
  Process self{.host = system.nodename,
               .pid = static_cast<std::uint64_t>(getpid()),
               .pid_namespace = own_pid_namespace(),
               .ancestors = own_ancestors(),
               .command = own_command(),
               .simulated = !variable("MOORAGE_SIMULATE").empty(),
               .machine = variable("MOORAGE_SIMULATE"),
               .cpus = own_cpus(),
               .job = job_name()};
  const std::vector<std::string> assigned = assigned_devices();
  if (!assigned.empty()) self.assigned_uuid = assigned.front();
  if (assigned.empty() && variable(kJobVariable).empty() && !variable(kWrapVariable).empty()) {
    self.job = variable(kWrapVariable);
  }
  if (assigned.size() > 1) self.assigned_uuids = assigned;
  self.local_rank = first_number({"MOORAGE_LOCAL_RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK",
                                  "MV2_COMM_WORLD_LOCAL_RANK", "FLUX_TASK_LOCAL_ID"});
  self.rank =
      first_number({"RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "FLUX_TASK_RANK"});
  if (is_slurm_task()) {
    if (!self.local_rank) self.local_rank = first_number({"SLURM_LOCALID"});
    if (!self.rank) self.rank = first_number({"SLURM_PROCID"});
  }
  if (!self.rank) self.rank = self.local_rank;
  self.workers_per_gpu = workers_per_gpu();
  return self;
}

}  // namespace moorage::status
