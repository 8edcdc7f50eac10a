#include "guard/reporter.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "base/error.hpp"
#include "status/wording.hpp"

namespace moorage::guard {
namespace {

/// In one write, so that the lines of workers that share a terminal do not mix.
void print(const std::string& text) {
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, text.data(), text.size());
}

/// A program may catch the error of a refused context and carry on. It still must not succeed.
void fail_at_exit() {
  const auto turn_into_failure = [](int status, void* process) {
    // The C library lets a handler call exit: it runs the remaining handlers with the new status.
    if (status == 0 && reinterpret_cast<std::intptr_t>(process) == getpid()) std::exit(1);
  };
  on_exit(turn_into_failure, reinterpret_cast<void*>(std::intptr_t{getpid()}));
}

bool is_self(const status::Process& process, const status::Process& self) {
  return process.pid == self.pid && process.born == self.born;
}

}  // namespace

Reporter::Reporter(const status::Process& self) {
  const bool supervised = publish_in(std::getenv(status::run_folder_variable));
  const bool examined = publish_in(std::getenv(status::doctor_folder_variable));
  const bool placed = !self.assigned_uuid.empty();
  judges_ = !supervised && (placed || !examined);
  if (supervised || !placed) return;
  try {
    job_folder_ = status::job_folder(self.job);
    publishers_.emplace_back(job_folder_);
  } catch (const Error& error) {
    print("moorage: whether " + self.name() + " shares its GPU is unknown: " + error.what() + '\n');
  }
}

bool Reporter::publish_in(const char* folder) {
  if (folder == nullptr || *folder == '\0') return false;
  try {
    publishers_.emplace_back(folder);
    return true;
  } catch (const Error&) {
    // The watcher has gone, or is another user or in another container.
    return false;
  }
}

void Reporter::report(const status::Process& self) {
  for (const status::Publisher& publisher : publishers_) {
    try {
      publisher.publish(self);
    } catch (const Error& error) {
      // A process that outlives its watcher finds the folder gone, and has nobody to tell.
      if (errno == ENOENT || std::exchange(complained_, true)) continue;
      print("moorage: the guard's answer for " + self.name() + " is unknown: " + error.what() +
            '\n');
    }
  }
  if (judges_) judge_alone(self);
}

void Reporter::judge_alone(const status::Process& self) {
  std::vector<status::Process> processes{self};
  if (!job_folder_.empty()) {
    for (status::Process& other : status::read_processes(job_folder_)) {
      if (!is_self(other, self)) processes.push_back(std::move(other));
    }
  }
  for (status::Finding& finding : status::judge(processes)) {
    const auto is_mine = [&](const status::Process& process) { return is_self(process, self); };
    if (std::ranges::none_of(finding.processes, is_mine)) continue;
    if (!printed_.insert(finding.key()).second) continue;
    const bool shared = finding.kind == status::Finding::Kind::shared_device;
    if (!shared) finding.processes = {self};
    print("moorage: " + status::describe(finding));
    if (shared) {
      // Not exit: this thread is inside the program's call to CUDA, which its handlers would enter.
      std::fflush(stdout);
      _exit(1);
    }
    if (finding.fails_job) fail_at_exit();
  }
}

}  // namespace moorage::guard
