#include "job/machine/discover/simulated_files.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.hpp"
#include "job/machine/visibility.hpp"

namespace moorage {
namespace {

std::string kfd_node(unsigned number) {
  return fmt::format("/sys/class/kfd/kfd/topology/nodes/{}", number);
}

void add_kfd_gpu(SystemFiles::Contents& files, const Gpu& gpu, unsigned number) {
  const std::string node = kfd_node(number);
  const PciAddress pci = gpu.pci.value_or(PciAddress{.domain = static_cast<unsigned>(gpu.index)});
  const unsigned minor = 128 + number;
  files[node + "/properties"] = fmt::format(
      "cpu_cores_count 0\nsimd_count 440\nlocation_id {}\ndomain {}\ndrm_render_minor {}\n"
      "local_mem_size 0\nunique_id {}\n",
      pci.bus << 8 | pci.device << 3 | pci.function, pci.domain, minor,
      parse_unsigned(gpu.uuid.substr(4), 16).value_or(0));
  files[node + "/mem_banks/0/properties"] =
      fmt::format("heap_type 1\nsize_in_bytes {}\n", gpu.memory_bytes.value_or(0));
  if (gpu.numa_node) {
    files[node + "/io_links/0/properties"] =
        fmt::format("node_from {}\nnode_to {}\nweight 20\n", number, *gpu.numa_node);
  }
  files[fmt::format("/sys/class/drm/renderD{}/device/product_name", minor)] = gpu.model;
  files[fmt::format("/dev/dri/renderD{}", minor)] = "";
}

}  // namespace

SystemFiles simulated_files(const Inventory& machine) {
  SystemFiles::Contents files;
  unsigned next_node = 0;
  for (const NumaNode& node : machine.numa_nodes) {
    files[kfd_node(node.id) + "/properties"] =
        fmt::format("cpu_cores_count {}\nsimd_count 0\n", node.cpus.size());
    next_node = std::max(next_node, node.id + 1);
  }
  for (const Gpu* gpu : runtime_order(machine, Vendor::amd, false)) {
    add_kfd_gpu(files, *gpu, next_node++);
  }
  for (const Gpu& gpu : machine.gpus) {
    if (!gpu.pci) continue;
    const std::string folder = "/sys/bus/pci/devices/" + gpu.pci->str();
    files[folder + "/numa_node"] = gpu.numa_node ? std::to_string(*gpu.numa_node) : "-1";
    if (gpu.cpus) files[folder + "/local_cpulist"] = gpu.cpus->str();
  }
  return SystemFiles{std::move(files)};
}

}  // namespace moorage
