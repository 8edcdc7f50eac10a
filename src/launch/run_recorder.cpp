#include "launch/run_recorder.hpp"

#include <fmt/core.h>
#include <sys/stat.h>

#include <array>
#include <ctime>
#include <filesystem>
#include <fstream>

#include "base/text.hpp"
#include "status/directory.hpp"
#include "status/identity.hpp"
#include "status/journal.hpp"
#include "status/peak_files.hpp"

namespace moorage {
namespace {

using status::json_string;

/// Names sort by time. Reruns, and the nodes of one job, can share a log directory.
std::string make_run_directory(const std::string& log_dir, std::uint64_t time) {
  const auto seconds = static_cast<std::time_t>(time / 1'000'000'000);
  std::tm utc{};
  std::array<char, 32> stamp{};
  std::strftime(stamp.data(), stamp.size(), "run-%Y%m%d-%H%M%S", gmtime_r(&seconds, &utc));
  for (std::uint64_t millisecond = time / 1'000'000 % 1000;; ++millisecond) {
    std::string path =
        std::filesystem::absolute(log_dir) / fmt::format("{}-{:03}", stamp.data(), millisecond);
    if (mkdir(path.c_str(), 0777) == 0) return path;
    if (errno != EEXIST) throw_errno("cannot make " + quote(path));
  }
}

void write_file(const std::string& path, std::string_view text) {
  std::ofstream file{path};
  if (!(file << text << '\n' << std::flush)) throw_errno("cannot write " + quote(path));
}

class RunRecorder final : public Observer {
 public:
  RunRecorder(const Plan& plan, Command command, Supervision supervision)
      : plan_{to_json(plan)}, command_{std::move(command)}, supervision_{std::move(supervision)} {}

  EnvironmentChanges start(JobControl& job) override {
    job_ = &job;
    EnvironmentChanges changes{{status::run_directory_variable, std::nullopt}};
    keep_going([&] {
      const std::uint64_t started = status::now();
      folder_ = make_run_directory(supervision_.log_dir, started);
      write_file(folder_ + "/plan.json", plan_);
      events_.emplace(folder_ + "/events.jsonl");
      // Last, because it marks the directory as one that can be read.
      write_file(folder_ + "/run.json", description(started));
      changes[status::run_directory_variable] = folder_;
      if (supervision_.log_allocations) changes["MOORAGE_ALLOCATION_LOG"] = folder_;
      changes[status::peak_folder_variable] = peaks_.emplace("run").path();
    });
    return changes;
  }

  void finish(JobControl& /*job*/) override {
    if (!peaks_ || !events_) return;
    keep_going([this] {
      for (const status::LastPeak& peak : status::read_peak_files(peaks_->path())) {
        status::Journal{folder_ + '/' + peak.timeline}.add(
            "peak", status::now(),
            fmt::format(R"("ordinal":{},"peak_bytes":{})", peak.ordinal, peak.bytes));
      }
    });
  }

  void heard(std::string_view finding_kind, std::string_view message) override {
    if (finding_kind.empty()) return add("notice", "\"text\":" + json_string(message));
    add("finding",
        fmt::format(R"("kind":{},"text":{})", json_string(finding_kind), json_string(message)));
  }

  void ended(int status, std::string_view cause) override {
    add("end", fmt::format(R"("status":{},"text":{})", status, json_string(cause)));
  }

 private:
  [[nodiscard]] std::string description(std::uint64_t started) const {
    std::vector<std::string> words;
    words.reserve(command_.size());
    for (const std::string& word : command_) words.push_back(json_string(word));
    return fmt::format(
        R"({{"format": "moorage-run", "version": {}, "moorage": "{}", "host": {}, "started": {}, )"
        R"("command": [{}]}})",
        status::run_format_version, MOORAGE_VERSION, json_string(status::identify_self().host),
        status::json_seconds(started), join(words, ", "));
  }

  void add(std::string_view event, const std::string& members) {
    if (events_) keep_going([&] { events_->add(event, status::now(), members); });
  }

  /// A job is worth more than its record.
  template <typename Action>
  void keep_going(Action action) {
    try {
      action();
    } catch (const Error& error) {
      events_.reset();
      job_->say(fmt::format("{}; the run's record stops here, but the job goes on", error.what()));
    }
  }

  std::string plan_;
  Command command_;
  Supervision supervision_;
  JobControl* job_ = nullptr;
  std::string folder_;
  std::optional<status::Journal> events_;
  std::optional<status::WatchedFolder> peaks_;
};

}  // namespace

std::unique_ptr<Observer> run_recorder(const Plan& plan, const Command& command,
                                       const Supervision& supervision) {
  if (supervision.log_dir.empty()) return nullptr;
  return std::make_unique<RunRecorder>(plan, command, supervision);
}

}  // namespace moorage
