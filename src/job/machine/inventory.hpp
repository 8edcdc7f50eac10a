#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/id_set.hpp"

namespace moorage {

/// A GPU's number in nvidia-smi or amd-smi. It ignores every visibility variable.
enum class GpuIndex : unsigned {};
/// A device's number to CUDA or HIP. It means something in one process only.
enum class CudaOrdinal : unsigned {};

enum class Vendor { nvidia, amd };
/// Whether, and how, the GPU can use memory from `malloc`.
enum class Addressing { unknown, none, hmm, ats };

[[nodiscard]] std::string_view name_of(Vendor vendor);
[[nodiscard]] std::string_view name_of(Addressing addressing);

struct PciAddress {
  unsigned domain = 0;
  unsigned bus = 0;
  unsigned device = 0;
  unsigned function = 0;  ///< On a partitioned AMD GPU, the partition's number.

  /// Reads the forms of NVML and of sysfs.
  [[nodiscard]] static std::optional<PciAddress> parse(std::string_view text);
  /// As in sysfs: "000f:01:00.0".
  [[nodiscard]] std::string str() const;
  auto operator<=>(const PciAddress&) const = default;
};

struct MigSlice {
  std::string uuid;
  unsigned gi = 0;  ///< GPU instance. Slices of one instance share its memory.
  unsigned ci = 0;  ///< Compute instance.
  std::string profile;
  std::optional<std::uint64_t> memory_bytes;

  bool operator==(const MigSlice&) const = default;
};

/// An empty optional means that the machine gives no answer.
struct Gpu {
  GpuIndex index{};
  /// Its place in CUDA's or HIP's default order, where that differs from the order of addresses.
  std::optional<CudaOrdinal> cuda_index;
  Vendor vendor = Vendor::nvidia;
  std::string model;
  std::string uuid;  ///< Partitions of an AMD GPU share one; "GPU-XX" means that there is none.
  std::optional<PciAddress> pci;
  std::optional<std::uint64_t> memory_bytes;
  std::optional<unsigned> numa_node;
  std::optional<IdSet> cpus;
  Addressing addressing = Addressing::unknown;
  bool mig_enabled = false;  ///< If so, only its slices can run work, and there may be none.
  std::vector<MigSlice> mig;

  /// True of integrated GPUs such as the GB10, which have no memory of their own.
  [[nodiscard]] bool shares_host_memory() const {
    return !memory_bytes && !mig_enabled && addressing == Addressing::ats;
  }
  bool operator==(const Gpu&) const = default;
};

struct NumaNode {
  unsigned id = 0;
  IdSet cpus;  ///< Empty for a node that is only memory.
  std::optional<std::uint64_t> memory_bytes;

  bool operator==(const NumaNode&) const = default;
};

struct Nic {
  std::string name;
  std::optional<PciAddress> pci;
  std::optional<unsigned> numa_node;
  std::vector<GpuIndex> nearest_gpus;

  bool operator==(const Nic&) const = default;
};

/// A machine's hardware, whatever one job may use of it.
struct Inventory {
  std::string name;
  bool simulated = false;  ///< Described by a file, not found on this host.
  IdSet cpus;
  std::vector<IdSet> cores;  ///< Each core's hardware threads, by lowest CPU.
  std::vector<NumaNode> numa_nodes;
  std::optional<std::uint64_t> host_memory_bytes;
  std::vector<Gpu> gpus;  ///< By index.
  /// GPUs that the driver counts but does not let this process open.
  std::vector<GpuIndex> inaccessible_gpus;
  std::vector<Nic> nics;

  bool operator==(const Inventory&) const = default;
};

/// What a worker runs on: a whole GPU, or one MIG slice of it.
struct Device {
  Gpu gpu;
  std::optional<MigSlice> slice;

  [[nodiscard]] const std::string& uuid() const { return slice ? slice->uuid : gpu.uuid; }
  [[nodiscard]] std::optional<std::uint64_t> memory_bytes() const {
    return slice ? slice->memory_bytes : gpu.memory_bytes;
  }
  /// As `moorage devices` shows it and `--devices` takes it: "4", or "7:1" for a slice.
  [[nodiscard]] std::string label() const;
  bool operator==(const Device& other) const {
    return gpu.index == other.gpu.index && uuid() == other.uuid();
  }
};

/// The GPU itself, or its slices if it is in MIG mode.
[[nodiscard]] std::vector<Device> devices_of(const Gpu& gpu);
[[nodiscard]] std::vector<Device> devices_of(const Inventory& inventory);

/// The network cards nearest to a GPU: those paired with it, or else those on its NUMA node.
[[nodiscard]] std::vector<std::string> nearest_nics(const Inventory& inventory, const Gpu& gpu);

}  // namespace moorage
