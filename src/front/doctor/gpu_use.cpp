#include "front/doctor/gpu_use.hpp"

#include <algorithm>

#include "base/bytes.hpp"
#include "base/error.hpp"
#include "job/machine/discover/nvidia.hpp"
#include "job/machine/discover/occupancy.hpp"

namespace moorage::doctor {
namespace {

/// Returns whether the driver answered.
template <typename Function>
bool add_processes(view::LiveGpu& gpu, Function list) {
  std::vector<nvmlProcessInfo_t> listed(1024);
  auto count = static_cast<unsigned>(listed.size());
  if (!ask_device(gpu.uuid, list, &count, listed.data())) return false;
  listed.resize(count);
  for (const nvmlProcessInfo_t& process : listed) {
    if (std::ranges::count(gpu.processes, process.pid, &view::GpuProcess::pid) > 0) continue;
    const Holder holder = holder_of(process.pid, process.usedGpuMemory);
    gpu.processes.push_back({process.pid, holder.program, holder.used_bytes, holder.user});
  }
  return true;
}

}  // namespace

view::LiveGpu look_at(const Device& device, bool simulated) {
  view::LiveGpu gpu{.label = device.label(),
                    .uuid = device.uuid(),
                    .model = device.slice ? "MIG " + device.slice->profile : device.gpu.model,
                    .simulated = simulated,
                    .total_bytes = device.memory_bytes()};
  if (device.gpu.vendor != Vendor::nvidia) {
    const auto used = find_occupancy(device, simulated).used_bytes;
    if (used && gpu.total_bytes) gpu.free_bytes = excess(*gpu.total_bytes, *used);
    return gpu;
  }
  gpu.free_bytes = free_device_memory(gpu.uuid);
  if (nvmlUtilization_t rates{};
      ask_device(gpu.uuid, nvml().nvmlDeviceGetUtilizationRates, &rates)) {
    gpu.utilisation = rates.gpu;
  }
  gpu.lists_processes = add_processes(gpu, nvml().nvmlDeviceGetComputeRunningProcesses);
  add_processes(gpu, nvml().nvmlDeviceGetGraphicsRunningProcesses);
  std::ranges::stable_sort(gpu.processes, std::greater{}, &view::GpuProcess::bytes);
  return gpu;
}

std::optional<std::uint64_t> bytes_of_process(const std::string& uuid, std::uint64_t pid) try {
  view::LiveGpu gpu{.uuid = uuid};
  add_processes(gpu, nvml().nvmlDeviceGetComputeRunningProcesses);
  const auto found = std::ranges::find(gpu.processes, pid, &view::GpuProcess::pid);
  return found != gpu.processes.end() ? found->bytes : std::nullopt;
} catch (const Error&) {
  return std::nullopt;
}

}  // namespace moorage::doctor
