#include "job/machine/discover/occupancy.hpp"

#include <fmt/core.h>
#include <pwd.h>
#include <sys/stat.h>

#include <array>
#include <filesystem>

#include "base/error.hpp"
#include "base/system_files.hpp"
#include "base/text.hpp"
#include "driver/table/nvml.hpp"

namespace moorage {
namespace {

/// In a container, NVML may give the host's process ids, which here belong to somebody else.
bool is_the_listed_process(const std::string& folder) {
  constexpr const char* kFirstNamespace = "pid:[4026531836]";  // A constant of the kernel's.
  std::error_code unreadable;
  return std::filesystem::read_symlink("/proc/self/ns/pid", unreadable) == kFirstNamespace ||
         SystemFiles{}.read(folder + "/maps").value_or("").find("/libcuda.so") != std::string::npos;
}

Occupancy ask_nvml(const std::string& uuid) try {
  Occupancy occupancy;
  nvmlDevice_t device{};
  if (nvml().nvmlDeviceGetHandleByUUID(uuid.c_str(), &device) != NVML_SUCCESS) return occupancy;
  if (nvmlMemory_t memory{}; nvml().nvmlDeviceGetMemoryInfo(device, &memory) == NVML_SUCCESS) {
    occupancy.used_bytes = memory.used;
  }
  // A desktop's graphics do not make a GPU busy, so only compute processes are asked for.
  std::vector<nvmlProcessInfo_t> processes(1024);
  auto count = static_cast<unsigned>(processes.size());
  if (nvml().nvmlDeviceGetComputeRunningProcesses(device, &count, processes.data()) ==
      NVML_SUCCESS) {
    for (unsigned at = 0; at < count; ++at) {
      occupancy.holders.push_back(holder_of(processes[at].pid, processes[at].usedGpuMemory));
    }
  }
  return occupancy;
} catch (const Error&) {
  return {};
}

}  // namespace

Holder holder_of(unsigned pid, std::uint64_t used_bytes) {
  Holder holder{.pid = pid};
  if (used_bytes != 0 && used_bytes != static_cast<std::uint64_t>(NVML_VALUE_NOT_AVAILABLE)) {
    holder.used_bytes = used_bytes;
  }
  const std::string folder = fmt::format("/proc/{}", pid);
  if (struct stat owner{}; stat(folder.c_str(), &owner) == 0 && is_the_listed_process(folder)) {
    holder.user = user_name(owner.st_uid);
    holder.program = printable(SystemFiles{}.read(folder + "/comm").value_or(""));
  }
  return holder;
}

Occupancy find_occupancy(const Device& device, bool simulated) {
  if (device.gpu.vendor == Vendor::nvidia) return ask_nvml(device.uuid());
  if (simulated || !device.gpu.pci) return {};
  const auto used = SystemFiles{}.read(
      fmt::format("/sys/bus/pci/devices/{}/mem_info_vram_used", device.gpu.pci->str()));
  return {.used_bytes = parse_unsigned(used.value_or(""))};
}

std::string user_name(uid_t user) {
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4096> buffer{};
  getpwuid_r(user, &entry, buffer.data(), buffer.size(), &found);
  return found != nullptr ? printable(found->pw_name) : fmt::format("user {}", user);
}

}  // namespace moorage
