#include "job/launch/guard_observer.hpp"

#include <fmt/core.h>
#include <sys/inotify.h>

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "base/descriptor.hpp"
#include "base/error.hpp"
#include "base/text.hpp"
#include "records/directory.hpp"
#include "records/identity.hpp"
#include "records/losses.hpp"
#include "records/programs.hpp"
#include "records/wording.hpp"

namespace moorage {
namespace {

using namespace std::chrono_literals;
using status::Finding;

/// Workers tend to make a mistake together, so the folder is read this long after it changes.
constexpr auto kSettlingTime = 200ms;
/// How long a child has to show that a late CUDA_VISIBLE_DEVICES was set for its sake.
constexpr auto kPatienceForChild = 30s;
constexpr std::size_t kRecordsKept = 512;
constexpr const char* kRefusalCause = "the strict guard refused a context on another worker's GPU";

class GuardObserver final : public Observer {
 public:
  explicit GuardObserver(const Plan& plan) : is_wrapped_{plan.is_wrapped} {
    for (const Worker& worker : plan.workers) {
      for (const Device& device : worker.devices) names_[device.uuid()] = "GPU " + device.label();
      if (!is_wrapped_) ranks_.push_back(worker.rank);
    }
  }

  EnvironmentChanges start(JobControl& job) override {
    try {
      folder_.emplace("run");
    } catch (const Error& error) {
      job.say(fmt::format("each worker's guard must report for itself: {}", error.what()));
      return {{status::kRunFolderVariable, std::nullopt}};
    }
    const std::string& path = folder_->path();
    watch_folder(job);
    return {{status::kRunFolderVariable, path},
            {status::kJobVariable, path.substr(path.rfind('/') + 1)}};
  }

  void finish(JobControl& job) override {
    if (!folder_) return;
    if (timer_) job.loop().cancel(*timer_);
    job.loop().forget(changes_.get());
    keep_folder();
    const std::vector<status::Process> processes = read();
    for (const Finding& finding : status::judge(processes)) report(job, finding);
    if (is_wrapped_) judge_ranks(job, processes);
    for (const auto& [key, mistake] : mistakes_) {
      if (mistake.latecomers.empty()) continue;
      job.say(fmt::format("{} did the same at {}", status::who(mistake.latecomers), mistake.line));
    }
    report_unknown(job, processes);
    fail_for_lost_refusal(job);
  }

 private:
  /// A finding that has been reported. It outlasts the records, which are pruned.
  struct Mistake {
    std::string line;
    std::set<std::string> makers;
    std::vector<status::Process> latecomers;  ///< Made it after the report; only their names.
  };

  [[nodiscard]] std::vector<status::Process> read() {
    std::vector<status::Process> processes = folder_->read_and_prune(kRecordsKept);
    for (status::Process& process : processes) {
      // The workers of one job count as running together, even if one is done before another
      // starts.
      process.born = 0;
      if (process.rank) seen_ranks_.insert(*process.rank);
    }
    return processes;
  }

  /// A wrapped launcher's workers have no plan, so where each belongs shows only at the end.
  void judge_ranks(JobControl& job, std::vector<status::Process> processes) {
    std::erase_if(processes, [](const status::Process& process) { return !process.rank; });
    for (const Finding& finding : status::judge(processes, {.infer_workers = true})) {
      if (finding.kind != Finding::Kind::late_visibility) report(job, finding);
    }
  }

  /// Records and losses come by a rename, and a cleaner removes files, so the launcher can sleep
  /// until then.
  void watch_folder(JobControl& job) {
    changes_.reset(inotify_init1(IN_NONBLOCK | IN_CLOEXEC));
    if (!changes_ || !add_watch()) {
      // A user may have only so many watches. Without one, the folder is polled.
      changes_.reset();
      return look_soon(job);
    }
    job.loop().on_readable(changes_.get(), [this, &job] {
      std::array<char, 4096> events{};
      if (::read(changes_.get(), events.data(), events.size()) > 0) look_soon(job);
    });
  }

  bool add_watch() {
    return inotify_add_watch(changes_.get(), folder_->path().c_str(), IN_MOVED_TO | IN_DELETE) >= 0;
  }

  /// Undoes what a cleaner of /tmp has done. False if the folder is not being watched.
  bool keep_folder() try {
    folder_->restore();
    return changes_ && add_watch();
  } catch (const Error&) {
    return false;
  }

  void look_soon(JobControl& job) {
    if (timer_) return;
    timer_ = job.loop().after(kSettlingTime, [this, &job] {
      timer_.reset();
      bool look_again = !keep_folder();
      for (const Finding& finding : status::judge(read())) {
        if (is_certain(finding)) {
          report(job, finding);
        } else {
          look_again = true;
        }
      }
      fail_for_lost_refusal(job);
      if (look_again) look_soon(job);
    });
  }

  bool is_certain(const Finding& finding) {
    if (finding.kind != Finding::Kind::late_visibility) return true;
    const auto now = EventLoop::Clock::now();
    return now - first_seen_.try_emplace(finding.key(), now).first->second > kPatienceForChild ||
           std::ranges::any_of(finding.processes.front().late_changes,
                               &status::LateChange::relied_on);
  }

  void report(JobControl& job, const Finding& finding) {
    const auto [entry, is_new] = mistakes_.try_emplace(finding.key());
    Mistake& mistake = entry->second;
    for (const status::Process& process : finding.processes) {
      if (mistake.makers.insert(process.name()).second && !is_new) {
        mistake.latecomers.push_back({.pid = process.pid, .rank = process.rank});
      }
    }
    if (is_new) {
      mistake.line = status::line_text(finding.site);
      const std::string text = status::describe(finding, names_);
      job.report(status::name_of(finding.kind), trim(text));
    }
    if (finding.fails_job && !std::exchange(failed_, true)) {
      job.fail(finding.kind == Finding::Kind::shared_device
                   ? "the guard found two workers on one GPU"
                   : kRefusalCause);
    }
  }

  /// The worker has printed the finding itself, but may yet leave with status 0 through `_exit`.
  void fail_for_lost_refusal(JobControl& job) {
    if (status::has_lost(folder_->path(), status::Loss::refusal) && !std::exchange(failed_, true)) {
      job.fail(kRefusalCause);
    }
  }

  /// A helper program that ran unguarded is not worth a line if its worker's CUDA calls were seen.
  void report_unknown(JobControl& job, const std::vector<status::Process>& processes) const {
    if (status::has_lost(folder_->path(), status::Loss::record)) {
      return job.say("the guard's answer is unknown: " + status::loss_text(folder_->path()));
    }
    const status::Sightings sightings = status::read_sightings(folder_->path());
    // A program that was stopped while it loaded looks just like one that had no guard, and so
    // does one whose line is missing from the log.
    const bool cannot_tell = failed_ || job.has_stopped_workers() || !sightings.complete;
    std::map<std::string, std::vector<status::Process>> workers_by_reason;
    for (const unsigned rank : ranks_) {
      const auto blind = std::ranges::find_if(
          processes, [&](const auto& each) { return each.rank == rank && !each.blind.empty(); });
      const auto unseen = std::ranges::find(sightings.unseen, rank, &status::UnseenProgram::rank);
      std::string reason;
      if (blind != processes.end()) {
        reason = printable(blind->blind);
      } else if (seen_ranks_.contains(rank) || cannot_tell) {
        continue;
      } else if (unseen != sightings.unseen.end()) {
        reason = status::unseen_text(unseen->program);
      } else if (!sightings.guarded_ranks.contains(rank)) {
        reason = "the guard was never loaded into it; is the program statically linked?";
      }
      if (!reason.empty()) workers_by_reason[reason].push_back({.rank = rank});
    }
    for (const auto& [reason, workers] : workers_by_reason) {
      job.say(
          fmt::format("the guard's answer for {} is unknown: {}", status::who(workers), reason));
    }
  }

  bool is_wrapped_;
  status::DeviceNames names_;
  std::vector<unsigned> ranks_;
  std::optional<status::WatchedFolder> folder_;
  Descriptor changes_;
  std::optional<EventLoop::Timer> timer_;
  std::map<std::string, Mistake> mistakes_;  ///< By the finding's key.
  std::set<std::uint64_t> seen_ranks_;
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
