#include "job/machine/discover/cuda_order.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>

#include "base/argument_vector.hpp"
#include "base/descriptor.hpp"
#include "base/home.hpp"
#include "base/text.hpp"
#include "driver/table/cuda.hpp"

namespace moorage {
namespace {

constexpr int kPatienceMs = 30'000;  // Starting CUDA on idle GPUs can take many seconds.

/// What the program prints, or nothing if it cannot start or falls silent.
std::string output_of(const std::string& program, const Environment& environment) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return "";
  const Descriptor reader{ends[0]};
  Descriptor writer{ends[1]};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, writer.get(), STDOUT_FILENO);
  pid_t pid = 0;
  const int failure =
      posix_spawn(&pid, program.c_str(), &actions, nullptr,
                  ArgumentVector{std::vector{program}}.get(), ArgumentVector{environment}.get());
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) return "";
  writer.reset();

  std::string text;
  for (pollfd watch{reader.get(), POLLIN, 0};;) {
    const int ready = poll(&watch, 1, kPatienceMs);
    if (ready < 0 && errno == EINTR) continue;
    if (ready <= 0) {
      kill(pid, SIGKILL);
      text.clear();
      break;
    }
    std::array<char, 4096> buffer{};
    const ssize_t count = read(reader.get(), buffer.data(), buffer.size());
    if (count <= 0) break;
    text.append(buffer.data(), static_cast<std::size_t>(count));
  }
  while (waitpid(pid, nullptr, 0) < 0 && errno == EINTR) {
  }
  return text;
}

/// A line for each device: see cuda_order_main.cpp.
std::string ask_cuda(Environment environment, const char* order) {
  environment["CUDA_DEVICE_ORDER"] = order;
  environment["MOORAGE_GUARD"] = "off";
  return output_of(home() / "libexec/cuda-order", environment);
}

}  // namespace

std::optional<std::vector<StartedDevice>> started_cuda_devices() {
  if (dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD) == nullptr) return std::nullopt;
  const Cuda& driver = cuda();
  int count = 0;
  if (driver.cuDeviceGetCount(&count) != CUDA_SUCCESS) return std::nullopt;
  std::vector<StartedDevice> devices;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    CUdevice device{};
    CUuuid uuid{};
    unsigned flags = 0;
    int active = 0;
    if (driver.cuDeviceGet(&device, ordinal) == CUDA_SUCCESS) {
      driver.cuDeviceGetUuid(&uuid, device);
      driver.cuDevicePrimaryCtxGetState(device, &flags, &active);
    }
    devices.push_back({format_uuid(uuid.bytes), active != 0});
  }
  return devices;
}

bool find_gpus_through_cuda(Inventory& inventory, Environment environment) {
  // CUDA shows a MIG slice only to a process that names it.
  if (!lookup(environment, "CUDA_VISIBLE_DEVICES").value_or("").starts_with("MIG-")) {
    environment.erase("CUDA_VISIBLE_DEVICES");
  }
  const std::string listing = ask_cuda(std::move(environment), "PCI_BUS_ID");
  for (const std::string_view line : split(listing, '\n')) {
    const std::vector<std::string_view> fields = split(line, '\t');
    if (fields.size() != 5) continue;
    const std::string digits = printable(fields[0]);
    Gpu gpu{.index = GpuIndex{static_cast<unsigned>(inventory.gpus.size())},
            .model = printable(fields[4]),
            .uuid = "GPU-" + digits,
            .pci = PciAddress::parse(fields[1]),
            .memory_bytes = parse_unsigned(fields[2])};
    for (const Addressing mode : {Addressing::none, Addressing::hmm, Addressing::ats}) {
      if (fields[3] == name_of(mode)) gpu.addressing = mode;
    }
    if (const std::size_t tag = gpu.model.find(" MIG "); tag != std::string::npos) {
      gpu.mig = {{.uuid = "MIG-" + digits,
                  .profile = gpu.model.substr(tag + 5),
                  .memory_bytes = gpu.memory_bytes}};
      gpu.mig_enabled = true;
      gpu.model.resize(tag);
    }
    inventory.gpus.push_back(std::move(gpu));
  }
  return !inventory.gpus.empty();
}

bool learn_cuda_order(Inventory& inventory, Environment environment) {
  environment.erase("CUDA_VISIBLE_DEVICES");
  const std::string listing = ask_cuda(std::move(environment), "FASTEST_FIRST");

  unsigned place = 0;
  for (const std::string_view line : split(listing, '\n')) {
    const std::string_view uuid = split(line, '\t').front();
    for (const Device& device : devices_of(inventory)) {
      if (device.uuid().substr(4) != uuid) continue;
      Gpu& gpu = *std::ranges::find(inventory.gpus, device.gpu.index, &Gpu::index);
      if (!gpu.cuda_index) gpu.cuda_index = CudaOrdinal{place++};
    }
  }
  return place > 0;
}

}  // namespace moorage
