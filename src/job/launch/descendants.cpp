#include "job/launch/descendants.hpp"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <map>
#include <optional>

#include "base/descriptor.hpp"
#include "base/text.hpp"

namespace moorage {
namespace {

namespace fs = std::filesystem;

std::optional<ProcessIdentity> identify(pid_t pid) {
  const Descriptor file{
      open(("/proc/" + std::to_string(pid) + "/stat").c_str(), O_RDONLY | O_CLOEXEC)};
  std::array<char, 1024> buffer{};
  if (!file || read(file.get(), buffer.data(), buffer.size() - 1) <= 0) return std::nullopt;
  // The name, in parentheses, may hold anything; the fields after it start with the third.
  const std::string_view text{buffer.data()};
  const std::vector<std::string_view> fields = split(trim(text.substr(text.rfind(')') + 1)), ' ');
  if (fields.size() < 20) return std::nullopt;
  const auto number = [&](std::size_t field) { return parse_unsigned(fields[field]).value_or(0); };
  return ProcessIdentity{pid, static_cast<pid_t>(number(1)), static_cast<pid_t>(number(2)),
                         number(19)};
}

}  // namespace

void signal_if_same(const ProcessIdentity& process, int signal) {
  // The descriptor pins whichever process has the PID now; the check shows that it is ours.
  const Descriptor handle{static_cast<int>(syscall(SYS_pidfd_open, process.pid, 0))};
  const std::optional<ProcessIdentity> now = identify(process.pid);
  if (!now || now->started != process.started) return;
  if (handle &&
      (syscall(SYS_pidfd_send_signal, handle.get(), signal, nullptr, 0) == 0 || errno == ESRCH)) {
    return;
  }
  kill(process.pid, signal);  // Before Linux 5.3, and in some sandboxes.
}

std::vector<ProcessIdentity> find_descendants() {
  std::error_code error;
  const std::optional<ProcessIdentity> self = identify(getpid());
  if (!self || fs::read_symlink("/proc/self", error) != std::to_string(self->pid)) return {};

  std::multimap<pid_t, ProcessIdentity> by_parent;
  for (const auto& entry : fs::directory_iterator{"/proc", error}) {
    const auto pid = parse_unsigned(entry.path().filename().string());
    const auto process = pid ? identify(static_cast<pid_t>(*pid)) : std::nullopt;
    if (process) by_parent.emplace(process->parent, *process);
  }
  std::vector<ProcessIdentity> found;
  for (std::vector pending{*self}; !pending.empty();) {
    const ProcessIdentity parent = pending.back();
    pending.pop_back();
    while (const auto node = by_parent.extract(parent.pid)) {
      // One older than its parent was the child of an earlier holder of that PID.
      if (node.mapped().started < parent.started) continue;
      found.push_back(node.mapped());
      pending.push_back(node.mapped());
    }
  }
  return found;
}

}  // namespace moorage
