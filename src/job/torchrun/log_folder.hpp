#pragma once

#include <filesystem>

#include "job/launch/job.hpp"
#include "job/torchrun/settings.hpp"

namespace moorage::torchrun {

/// A job's files as torchrun lays them out: RUN_ID_xxxxxx/attempt_N/LOCAL_RANK/ holds stdout.log,
/// stderr.log and error.json.
class LogFolder final : public Attempts {
 public:
  /// Makes the job's folder. Throws `RequestError`.
  LogFolder(const Settings& settings, const Environment& inherited);
  LogFolder(const LogFolder&) = delete;
  LogFolder& operator=(const LogFolder&) = delete;
  /// Removes what stayed empty of a temporary folder.
  ~LogFolder() override;

  void prepare(std::vector<JobWorker>& workers, unsigned restarts, JobControl& job) override;
  /// The traceback in the worker's error file, which PyTorch's `@record` writes; or else where
  /// its errors went, if that is not the console.
  [[nodiscard]] std::string explain_failure(const JobWorker& worker) override;

 private:
  Logging logging_;
  std::string role_;
  std::filesystem::path root_;  ///< Empty if nothing is to be kept.
  std::filesystem::path job_folder_;
  std::string own_error_file_;  ///< Where whoever started the launcher looks for the cause.
};

/// The traceback or message in the text of an error file: each line indented, after a line break,
/// and safe to print. Empty if it has neither.
[[nodiscard]] std::string describe_error(std::string_view error_file);

}  // namespace moorage::torchrun
