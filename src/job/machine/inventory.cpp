#include "job/machine/inventory.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/text.hpp"

namespace moorage {

std::string_view name_of(Vendor vendor) { return vendor == Vendor::amd ? "amd" : "nvidia"; }

std::string_view name_of(Addressing addressing) {
  static constexpr std::array kNames{"unknown", "none", "hmm", "ats"};
  return kNames.at(static_cast<std::size_t>(addressing));
}

std::optional<PciAddress> PciAddress::parse(std::string_view text) {
  const std::vector<std::string_view> halves = split(trim(text), '.');
  const std::vector<std::string_view> fields = split(halves.front(), ':');
  if (halves.size() != 2 || fields.size() != 3) return std::nullopt;
  const auto domain = parse_unsigned(fields[0], 16);
  const auto bus = parse_unsigned(fields[1], 16);
  const auto device = parse_unsigned(fields[2], 16);
  const auto function = parse_unsigned(halves[1], 16);
  if (!domain || !bus || !device || !function) return std::nullopt;
  if (*domain > UINT32_MAX || *bus > 0xff || *device > 0x1f || *function > 7) return std::nullopt;
  return PciAddress{static_cast<unsigned>(*domain), static_cast<unsigned>(*bus),
                    static_cast<unsigned>(*device), static_cast<unsigned>(*function)};
}

std::string PciAddress::str() const {
  return fmt::format("{:04x}:{:02x}:{:02x}.{:x}", domain, bus, device, function);
}

std::string Device::label() const {
  const auto index = static_cast<unsigned>(gpu.index);
  if (!slice) return std::to_string(index);
  return fmt::format("{}:{}", index, std::ranges::find(gpu.mig, *slice) - gpu.mig.begin());
}

std::vector<Device> devices_of(const Gpu& gpu) {
  std::vector<Device> devices;
  if (!gpu.mig_enabled) devices.push_back({gpu, std::nullopt});
  for (const MigSlice& slice : gpu.mig) devices.push_back({gpu, slice});
  return devices;
}

std::vector<Device> devices_of(const Inventory& inventory) {
  std::vector<Device> devices;
  for (const Gpu& gpu : inventory.gpus) {
    for (Device& device : devices_of(gpu)) devices.push_back(std::move(device));
  }
  return devices;
}

std::vector<std::string> nearest_nics(const Inventory& inventory, const Gpu& gpu) {
  std::vector<std::string> paired;
  std::vector<std::string> on_node;
  for (const Nic& nic : inventory.nics) {
    if (std::ranges::count(nic.nearest_gpus, gpu.index) > 0) paired.push_back(nic.name);
    if (nic.numa_node && nic.numa_node == gpu.numa_node) on_node.push_back(nic.name);
  }
  return paired.empty() ? on_node : paired;
}

}  // namespace moorage
