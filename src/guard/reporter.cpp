#include "guard/reporter.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "base/error.hpp"
#include "base/files.hpp"
#include "records/identity.hpp"
#include "records/losses.hpp"
#include "records/wording.hpp"

namespace moorage::guard {
namespace {

/// In one write, so that the lines of workers that share a terminal do not mix.
void print(const std::string& text) { write_quietly(STDERR_FILENO, text); }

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
  const bool supervised = publish_in(std::getenv(status::kRunFolderVariable));
  const bool examined = publish_in(std::getenv(status::kDoctorFolderVariable));
  const bool placed = !self.assigned_uuid.empty();
  judges_ = !supervised && (placed || !examined);
  is_wrapped_ = !placed && std::getenv(status::kWrapVariable) != nullptr;
  if (supervised || !(placed || is_wrapped_)) return;
  try {
    const std::string folder = status::job_folder(self.job);
    outlets_.emplace_back().folder = folder;
    if (placed) job_folder_ = folder;
  } catch (const Error& error) {
    if (is_wrapped_) return;  // Only `top` will miss it.
    print("moorage: whether " + self.name() + " shares its GPU is unknown: " + error.what() + '\n');
  }
}

bool Reporter::publish_in(const char* folder) {
  if (folder == nullptr || *folder == '\0') return false;
  Outlet& outlet = outlets_.emplace_back();
  outlet.folder = folder;
  try {
    outlet.publisher.emplace(folder);
    return true;
  } catch (const Error&) {
    // The watcher has gone, is another user or in another container, or has no room for us.
    status::note_loss(folder, status::Loss::record);
    return false;
  }
}

bool Reporter::publish(Outlet& outlet, const status::Process& self) {
  const bool expected = outlet.publisher || outlet.folder == job_folder_;
  try {
    if (!outlet.publisher) outlet.publisher.emplace(outlet.folder);
    outlet.publisher->publish(self);
    return true;
  } catch (const Error& error) {
    // A process that outlives its watcher finds the folder gone, and has nobody to tell.
    if (expected && errno != ENOENT && !std::exchange(complained_, true)) {
      print("moorage: the guard's answer for " + self.name() + " is unknown: " + error.what() +
            '\n');
    }
    return false;
  }
}

void Reporter::report(const status::Process& self) {
  for (Outlet& outlet : outlets_) {
    if (publish(outlet, self)) continue;
    status::note_loss(outlet.folder.c_str(), status::Loss::record);
    if (std::ranges::any_of(self.devices, &status::DeviceUse::refused)) {
      status::note_loss(outlet.folder.c_str(), status::Loss::refusal);
    }
    judges_ = judges_ || (!self.assigned_uuid.empty() && access(outlet.folder.c_str(), F_OK) == 0);
  }
  if (judges_) judge_alone(self);
}

void Reporter::restore(const status::Process& self) {
  for (Outlet& outlet : outlets_) {
    if (outlet.publisher && !outlet.publisher->is_intact()) outlet.publisher->publish(self);
  }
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
    // A wrapped launcher sets the variable for its children, and is not to be blamed for that.
    if (is_wrapped_ && finding.kind == status::Finding::Kind::late_visibility &&
        std::ranges::none_of(self.late_changes, &status::LateChange::relied_on)) {
      continue;
    }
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
