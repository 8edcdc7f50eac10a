#pragma once

#include <deque>
#include <set>
#include <string>

#include "status/directory.hpp"

namespace moorage::guard {

/// Gets a process's record to whoever judges it: `moorage run`, `moorage doctor`, or, for a worker
/// with no supervisor, the process itself. Not thread-safe.
class Reporter {
 public:
  explicit Reporter(const status::Process& self);

  /// With no supervisor, this prints new findings and fails the process for those that fail a job.
  void report(const status::Process& self);

 private:
  bool publish_in(const char* folder);
  void judge_alone(const status::Process& self);

  std::deque<status::Publisher> publishers_;
  bool judges_ = false;
  std::string job_folder_;  ///< Where its colleagues publish, if it judges.
  std::set<std::string> printed_;
  bool complained_ = false;
};

}  // namespace moorage::guard
