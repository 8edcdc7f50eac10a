#include "records/findings.hpp"

#include <algorithm>
#include <map>
#include <tuple>

#include "base/bytes.hpp"
#include "records/identity.hpp"

namespace moorage::status {
namespace {

using Kind = Finding::Kind;

/// More than an import takes by accident: a worker that holds this much on a device works there.
constexpr std::uint64_t kWorkingBytes = 256_MiB;

const DeviceUse* use_of(const Process& process, std::string_view uuid) {
  const auto found = std::ranges::find_if(
      process.devices, [&](const DeviceUse& use) { return same_device(use.uuid, uuid); });
  return found != process.devices.end() ? &*found : nullptr;
}

/// The first of its own devices that the process has used, or null.
const DeviceUse* own_use(const Process& process) {
  const auto found = std::ranges::find_if(
      process.devices, [&](const DeviceUse& use) { return is_own_device(process, use.uuid); });
  return found != process.devices.end() ? &*found : nullptr;
}

bool is_placed(const Process& process) { return !process.assigned_uuid.empty(); }

bool overlap(const Process& first, const Process& second) {
  return first.born <= second.last_seen && second.born <= first.last_seen;
}

/// A worker is all the processes of one rank; with no ranks, each process is one.
bool same_worker(const Process& first, const Process& second) {
  if (&first == &second) return true;
  return first.host == second.host && first.job == second.job && first.rank &&
         first.rank == second.rank;
}

/// Whether they are different workers of one job that had this host at the same time.
bool are_colleagues(const Process& first, const Process& second) {
  return first.host == second.host && first.job == second.job && !same_worker(first, second) &&
         overlap(first, second);
}

class Judge {
 public:
  Judge(const std::vector<Process>& processes, const Rules& rules)
      : processes_{processes}, rules_{rules} {
    for (const Process& process : processes_) homes_[&process] = home_of(process);
  }

  std::vector<Finding> findings() && {
    for (const Process& process : processes_) {
      find_late_change(process);
      find_strays(process);
      if (process.use_after_fork) {
        add({.kind = Kind::use_after_fork,
             .processes = {process},
             .site = *process.use_after_fork});
      }
    }
    for (const Process& process : processes_) find_sharing(process);
    return std::move(findings_);
  }

 private:
  /// The device that the process works on, or null.
  [[nodiscard]] const DeviceUse* home_of(const Process& process) const {
    if (!is_placed(process)) return rules_.infer_workers ? likeliest_home(process) : nullptr;
    const DeviceUse* own = own_use(process);
    const bool worker_is_home = std::ranges::any_of(processes_, [&](const Process& other) {
      return same_worker(process, other) && own_use(other) != nullptr;
    });
    return worker_is_home ? own : real_device(process);
  }

  [[nodiscard]] const DeviceUse* likeliest_home(const Process& process) const {
    const auto likelihood = [&](const DeviceUse& use) {
      const auto others_there = std::ranges::count_if(processes_, [&](const Process& other) {
        return are_colleagues(process, other) && use_of(other, use.uuid) != nullptr;
      });
      // Imports come first, so of two equals the later is the one that was meant.
      return std::tuple{!use.peer, process.local_rank == use.ordinal, use.allocated_bytes,
                        -others_there, &use};
    };
    const auto best = std::ranges::max_element(process.devices, {}, likelihood);
    return best != process.devices.end() ? &*best : nullptr;
  }

  [[nodiscard]] bool works_on(const Process& process, std::string_view uuid) const {
    const DeviceUse* home = homes_.at(&process);
    if (home != nullptr && !home->refused && same_device(home->uuid, uuid)) return true;
    return is_own_device(process, uuid) && use_of(process, uuid) != nullptr;
  }

  [[nodiscard]] bool is_stray(const Process& process, const DeviceUse& use) const {
    if (use.peer) return false;
    if (is_placed(process)) return !is_own_device(process, use.uuid);
    // One program may use many GPUs. A context is astray only on another worker's.
    return &use != homes_.at(&process) &&
           std::ranges::any_of(processes_, [&](const Process& other) {
             return are_colleagues(process, other) && works_on(other, use.uuid);
           });
  }

  void find_strays(const Process& process) {
    for (const DeviceUse& use : process.devices) {
      if (!is_stray(process, use)) continue;
      add({.kind = Kind::stray_context,
           .processes = {process},
           .devices = {use.uuid},
           .site = use.site,
           .fails_job = use.refused});
    }
  }

  /// Launchers set the variable in their own environment for the child that they start next.
  [[nodiscard]] bool was_for_a_child(const Process& parent, const LateChange& change) const {
    return !change.relied_on && std::ranges::any_of(processes_, [&](const Process& child) {
      return child.host == parent.host && child.start && !child.fork &&
             child.visible == change.value && std::ranges::count(child.ancestors, parent.pid) > 0;
    });
  }

  void find_late_change(const Process& process) {
    for (const LateChange& change : process.late_changes) {
      if (was_for_a_child(process, change)) continue;
      add({.kind = Kind::late_visibility,
           .processes = {process},
           .site = change.site,
           .value = change.value});
    }
  }

  void find_sharing(const Process& process) {
    const DeviceUse* home = homes_.at(&process);
    if (home == nullptr || home->refused) return;
    std::vector<Process> workers{process};
    for (const Process& other : processes_) {
      const auto is_listed = [&](const Process& listed) { return !are_colleagues(listed, other); };
      if (are_colleagues(process, other) && works_on(other, home->uuid) &&
          std::ranges::none_of(workers, is_listed)) {
        workers.push_back(other);
      }
    }
    const std::uint64_t room =
        std::max(process.workers_per_gpu, is_placed(process) ? 1 : rules_.workers_per_gpu);
    if (workers.size() <= room) return;
    // The line to blame is in a worker that does not belong there.
    const auto intruder = std::ranges::find_if(
        workers, [&](const Process& worker) { return !is_own_device(worker, home->uuid); });
    if (intruder != workers.end()) std::iter_swap(workers.begin(), intruder);
    const Site site = use_of(workers.front(), home->uuid)->site;
    add({.kind = Kind::shared_device,
         .processes = std::move(workers),
         .devices = {home->uuid},
         .site = site,
         .fails_job = true});
  }

  void add(Finding finding) {
    const auto known = std::ranges::find(findings_, finding.key(), &Finding::key);
    if (known == findings_.end()) return findings_.push_back(std::move(finding));
    for (Process& process : finding.processes) {
      if (std::ranges::count(known->processes, process.name(), &Process::name) > 0) continue;
      known->processes.push_back(std::move(process));
    }
    for (std::string& uuid : finding.devices) {
      if (std::ranges::count(known->devices, uuid) == 0) known->devices.push_back(std::move(uuid));
    }
    known->fails_job |= finding.fails_job;
  }

  const std::vector<Process>& processes_;
  Rules rules_;
  std::map<const Process*, const DeviceUse*> homes_;
  std::vector<Finding> findings_;
};

}  // namespace

std::string Finding::key() const {
  const std::string prefix = std::to_string(static_cast<int>(kind)) + ' ';
  if (kind == Kind::shared_device) return prefix + devices.front();
  const Frame* frame = site.user_frame();
  if (frame == nullptr && !site.frames.empty()) frame = &site.frames.back();
  return prefix + (frame != nullptr ? place_of(*frame) : site.library);
}

const DeviceUse* real_device(const Process& process) {
  if (const DeviceUse* own = own_use(process)) return own;
  const auto most = std::ranges::max_element(process.devices, {}, &DeviceUse::allocated_bytes);
  if (most == process.devices.end()) return nullptr;
  // While it can still turn to its own device, a context elsewhere may be only an import's.
  const bool settled = !process.sees_assigned || most->allocated_bytes >= kWorkingBytes ||
                       (!process.alive && most->allocated_bytes > 0);
  return settled ? &*most : nullptr;
}

std::vector<Finding> judge(const std::vector<Process>& processes, const Rules& rules) {
  return Judge{processes, rules}.findings();
}

}  // namespace moorage::status
