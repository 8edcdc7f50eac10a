#pragma once

#include <deque>
#include <optional>
#include <set>
#include <string>

#include "records/directory.hpp"

namespace moorage::guard {

/// Gets a process's record to whoever judges it: `moorage run`, `moorage doctor`, or, for a worker
/// with no supervisor, the process itself. Not thread-safe.
class Reporter {
 public:
  explicit Reporter(const status::Process& self);

  /// With no supervisor, or none that the record can reach, this prints new findings and fails the
  /// process for those that fail a job.
  void report(const status::Process& self);
  /// Publishes the record again wherever it has been removed. Throws `Error`.
  void restore(const status::Process& self);

 private:
  /// A watcher's folder, or that of the job's colleagues.
  struct Outlet {
    std::string folder;
    std::optional<status::Publisher> publisher;  ///< None until its files could be made.
  };

  bool publish_in(const char* folder);
  /// Whether the record is there now.
  bool publish(Outlet& outlet, const status::Process& self);
  void judge_alone(const status::Process& self);

  std::deque<Outlet> outlets_;
  bool judges_ = false;
  bool is_wrapped_ = false;  ///< Under `moorage wrap`, and not placed.
  std::string job_folder_;   ///< Where its colleagues publish, if it judges.
  std::set<std::string> printed_;
  bool complained_ = false;
};

}  // namespace moorage::guard
