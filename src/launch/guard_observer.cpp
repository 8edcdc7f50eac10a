#include "launch/guard_observer.hpp"

#include <fmt/core.h>
#include <sys/inotify.h>

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "base/descriptor.hpp"
#include "base/error.hpp"
#include "base/text.hpp"
#include "status/directory.hpp"
#include "status/identity.hpp"
#include "status/programs.hpp"
#include "status/wording.hpp"

namespace moorage {
namespace {

using namespace std::chrono_literals;
using status::Finding;

/// Workers tend to make a mistake together, so the folder is read this long after it changes.
constexpr auto settling_time = 200ms;
/// How long a child has to show that a late CUDA_VISIBLE_DEVICES was set for its sake.
constexpr auto patience_for_child = 30s;
constexpr std::size_t records_kept = 512;

class GuardObserver final : public Observer {
 public:
  explicit GuardObserver(const Plan& plan) {
    for (const Worker& worker : plan.workers) {
      names_[worker.device.uuid()] = "GPU " + worker.device.label();
      ranks_.push_back(worker.rank);
    }
  }

  EnvironmentChanges start(JobControl& job) override {
    try {
      folder_.emplace("run");
    } catch (const Error& error) {
      job.say(fmt::format("each worker's guard must report for itself: {}", error.what()));
      return {{status::run_folder_variable, std::nullopt}};
    }
    const std::string& path = folder_->path();
    watch_folder(job);
    return {{status::run_folder_variable, path},
            {status::job_variable, path.substr(path.rfind('/') + 1)}};
  }

  void finish(JobControl& job) override {
    if (!folder_) return;
    if (timer_) job.loop().cancel(*timer_);
    job.loop().forget(changes_.get());
    const std::vector<status::Process> processes = read();
    for (const Finding& finding : status::judge(processes)) {
      report(job, finding);
      report_latecomers(job, finding);
    }
    report_unknown(job, processes);
  }

 private:
  [[nodiscard]] std::vector<status::Process> read() const {
    std::vector<status::Process> processes = status::read_processes(folder_->path());
    // The workers of one job count as running together, even if one is done before another starts.
    for (status::Process& process : processes) process.born = 0;
    return processes;
  }

  /// Each record is published by a rename, so the launcher can sleep until there is one.
  void watch_folder(JobControl& job) {
    changes_.reset(inotify_init1(IN_NONBLOCK | IN_CLOEXEC));
    if (!changes_ || inotify_add_watch(changes_.get(), folder_->path().c_str(), IN_MOVED_TO) < 0) {
      // A user may have only so many watches. Without one, the folder is polled.
      changes_.reset();
      return look_soon(job);
    }
    job.loop().on_readable(changes_.get(), [this, &job] {
      std::array<char, 4096> events{};
      if (::read(changes_.get(), events.data(), events.size()) > 0) look_soon(job);
    });
  }

  void look_soon(JobControl& job) {
    if (timer_) return;
    timer_ = job.loop().after(settling_time, [this, &job] {
      timer_.reset();
      bool look_again = !changes_;
      for (const Finding& finding : status::judge(read())) {
        if (is_certain(finding)) {
          report(job, finding);
        } else {
          look_again = true;
        }
      }
      folder_->prune(records_kept);
      if (look_again) look_soon(job);
    });
  }

  bool is_certain(const Finding& finding) {
    if (finding.kind != Finding::Kind::late_visibility) return true;
    const auto now = EventLoop::Clock::now();
    return now - first_seen_.try_emplace(finding.key(), now).first->second > patience_for_child ||
           std::ranges::any_of(finding.processes.front().late_changes,
                               &status::LateChange::relied_on);
  }

  void report(JobControl& job, const Finding& finding) {
    const auto [named, is_new] = named_.try_emplace(finding.key());
    if (is_new) {
      for (const status::Process& process : finding.processes) named->second.insert(process.name());
      const std::string text = status::describe(finding, names_);
      job.report(status::name_of(finding.kind), trim(text));
    }
    if (finding.fails_job && !std::exchange(failed_, true)) {
      job.fail(finding.kind == Finding::Kind::shared_device
                   ? "the guard found two workers on one GPU"
                   : "the strict guard refused a context on another worker's GPU");
    }
  }

  /// Names the workers that made a mistake after it had been reported.
  void report_latecomers(JobControl& job, const Finding& finding) {
    std::vector<status::Process> others = finding.processes;
    const std::set<std::string>& named = named_[finding.key()];
    std::erase_if(others, [&](const auto& process) { return named.contains(process.name()); });
    if (others.empty()) return;
    job.say(
        fmt::format("{} did the same at {}", status::who(others), status::line_text(finding.site)));
  }

  /// A helper program that ran unguarded is not worth a line if its worker's CUDA calls were seen.
  void report_unknown(JobControl& job, const std::vector<status::Process>& processes) const {
    const status::Sightings sightings = status::read_sightings(folder_->path());
    // A program that was stopped while it loaded looks just like one that had no guard.
    const bool cannot_tell = failed_ || job.has_stopped_workers();
    std::map<std::string, std::vector<status::Process>> workers_by_reason;
    for (const unsigned rank : ranks_) {
      const auto blind = std::ranges::find_if(
          processes, [&](const auto& each) { return each.rank == rank && !each.blind.empty(); });
      const auto unseen = std::ranges::find(sightings.unseen, rank, &status::UnseenProgram::rank);
      std::string reason;
      if (blind != processes.end()) {
        reason = printable(blind->blind);
      } else if (std::ranges::count(processes, rank, &status::Process::rank) > 0 || cannot_tell) {
        continue;
      } else if (unseen != sightings.unseen.end()) {
        reason = status::unseen_text(unseen->program);
      } else if (!sightings.guarded_ranks.contains(rank) && sightings.complete) {
        reason = "the guard was never loaded into it; is the program statically linked?";
      }
      if (!reason.empty()) workers_by_reason[reason].push_back({.rank = rank});
    }
    for (const auto& [reason, workers] : workers_by_reason) {
      job.say(
          fmt::format("the guard's answer for {} is unknown: {}", status::who(workers), reason));
    }
  }

  status::DeviceNames names_;
  std::vector<unsigned> ranks_;
  std::optional<status::WatchedFolder> folder_;
  Descriptor changes_;
  std::optional<EventLoop::Timer> timer_;
  std::map<std::string, std::set<std::string>> named_;  ///< Who was named, by reported finding.
  std::map<std::string, EventLoop::Clock::time_point> first_seen_;
  bool failed_ = false;
};

}  // namespace

std::unique_ptr<Observer> guard_observer(const Plan& plan) {
  const EnvironmentChanges& variables = plan.workers.front().env;
  const auto mode = variables.find("MOORAGE_GUARD");
  if (mode == variables.end() || mode->second == "off") return nullptr;
  return std::make_unique<GuardObserver>(plan);
}

}  // namespace moorage
