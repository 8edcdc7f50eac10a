#include "simulator/cuda/hardware.hpp"

#include <cctype>
#include <cstdio>

#include "base/bytes.hpp"
#include "base/error.hpp"
#include "job/machine/machine_file.hpp"
#include "job/machine/visibility.hpp"

namespace moorage::simulated {
namespace {

/// For machines that do not say how much memory a GPU has.
constexpr std::uint64_t kUnstatedMemoryBytes = 16_GiB;

/// The 32 digits after "GPU-" or "MIG-".
CUuuid uuid_of(std::string_view text) {
  CUuuid uuid{};
  std::size_t digits = 0;
  for (const char letter : text.substr(text.find('-') + 1)) {
    if (std::isxdigit(static_cast<unsigned char>(letter)) == 0 || digits == 32) continue;
    const int value = letter <= '9' ? letter - '0' : (letter | 0x20) - 'a' + 10;
    char& byte = uuid.bytes[digits++ / 2];
    byte = static_cast<char>(static_cast<unsigned char>(byte) << 4 | value);
  }
  return uuid;
}

DeviceModel model_of(const moorage::Device& device, const Inventory& inventory) {
  const Gpu& gpu = device.gpu;
  const auto memory =
      gpu.shares_host_memory() ? inventory.host_memory_bytes : device.memory_bytes();
  return {.name = device.slice ? gpu.model + " MIG " + device.slice->profile : gpu.model,
          .uuid = uuid_of(device.uuid()),
          .pci = gpu.pci.value_or(PciAddress{}).str(),
          .memory_bytes = memory.value_or(kUnstatedMemoryBytes),
          .numa_node = gpu.numa_node ? static_cast<int>(*gpu.numa_node) : -1,
          .slice = device.slice.has_value(),
          .integrated = gpu.shares_host_memory(),
          .pageable_access = gpu.addressing == Addressing::hmm || gpu.addressing == Addressing::ats,
          .host_page_tables = gpu.addressing == Addressing::ats,
          .ledger = Ledger{device.uuid()}};
}

Inventory named_machine() {
  if (auto inventory = simulated_machine()) return *std::move(inventory);
  throw Error{"MOORAGE_SIMULATE is not set; use `moorage simulate MACHINE -- COMMAND`"};
}

}  // namespace

Hardware visible_hardware() try {
  const Inventory inventory = named_machine();
  const Visibility visibility = cuda_visibility(inventory, current_environment());
  require(!visibility.invalid, CUDA_ERROR_INVALID_DEVICE);
  require(!visibility.devices.empty(), CUDA_ERROR_NO_DEVICE);
  Hardware hardware;
  for (const auto& device : visibility.devices) {
    hardware.devices.push_back(model_of(device, inventory));
  }
  for (const NumaNode& node : inventory.numa_nodes) {
    hardware.numa_nodes.push_back(static_cast<int>(node.id));
  }
  if (hardware.numa_nodes.empty()) hardware.numa_nodes = {0};
  return hardware;
} catch (const Error& error) {
  std::fprintf(stderr, "moorage: simulated CUDA driver: %s\n", error.what());
  throw Refusal{CUDA_ERROR_NO_DEVICE};
}

}  // namespace moorage::simulated
