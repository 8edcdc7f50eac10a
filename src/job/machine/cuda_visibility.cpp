#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>

#include "base/text.hpp"
#include "job/machine/visibility.hpp"

namespace moorage {
namespace {

/// The devices that one entry names, or why it ends the list.
struct Match {
  std::vector<Device> devices;
  std::string fault;
};

bool is_uuid(std::string_view entry) {
  return entry.starts_with("GPU-") || entry.starts_with("MIG-");
}

/// The tag must match exactly; the digits may be in either case.
bool abbreviates(std::string_view prefix, std::string_view uuid) {
  return prefix.size() > 4 && uuid.starts_with(prefix.substr(0, 4)) &&
         lower(uuid).starts_with(lower(prefix));
}

/// MIG-GPU-<uuid>/<GPU instance>/<compute instance>, the form of drivers before 470.
bool is_old_name(std::string_view entry, const Gpu& gpu, const MigSlice& slice) {
  const std::vector<std::string_view> parts = split(entry, '/');
  return parts.size() == 3 && entry.starts_with("MIG-") &&
         abbreviates(parts[0].substr(4), gpu.uuid) && parse_unsigned(parts[1]) == slice.gi &&
         parse_unsigned(parts[2]) == slice.ci;
}

Match match_uuid(std::string_view entry, const std::vector<const Gpu*>& gpus) {
  std::vector<Match> matches;
  for (const Gpu* gpu : gpus) {
    if (abbreviates(entry, gpu->uuid)) matches.push_back({devices_of(*gpu)});
    for (const MigSlice& slice : gpu->mig) {
      if (abbreviates(entry, slice.uuid) || is_old_name(entry, *gpu, slice)) {
        matches.push_back({{Device{*gpu, slice}}});
      }
    }
  }
  if (matches.size() == 1) return matches.front();
  return {.fault = matches.empty() ? "matches no device" : "matches several devices"};
}

Match match_index(std::string_view entry, const std::vector<const Gpu*>& gpus) {
  // Like the driver, strtol allows blanks and a sign before the number and anything after it.
  const std::string text{entry};
  char* end = nullptr;
  const long index = std::strtol(text.c_str(), &end, 10);
  if (end == text.c_str()) return {.fault = "is neither an index nor a UUID"};
  if (index < 0 || static_cast<std::size_t>(index) >= gpus.size()) {
    return {.fault = fmt::format("is not among the {} GPUs, which count from 0", gpus.size())};
  }
  return {devices_of(*gpus[static_cast<std::size_t>(index)])};
}

}  // namespace

std::vector<const Gpu*> runtime_order(const Inventory& inventory, Vendor vendor, bool by_address) {
  std::vector<const Gpu*> gpus;
  for (const Gpu& gpu : inventory.gpus) {
    if (gpu.vendor == vendor) gpus.push_back(&gpu);
  }
  if (std::ranges::all_of(gpus, [](const Gpu* gpu) { return gpu->pci.has_value(); })) {
    std::ranges::stable_sort(gpus, {}, &Gpu::pci);
  }
  if (by_address) return gpus;

  // GPUs with a stated place take it; the others fill the gaps in order of address.
  const auto stated =
      std::ranges::stable_partition(gpus, [](const Gpu* gpu) { return !gpu->cuda_index; });
  std::ranges::stable_sort(stated, {}, &Gpu::cuda_index);
  std::vector<const Gpu*> order(gpus.begin(), stated.begin());
  for (const Gpu* gpu : stated) {
    const auto place = std::min(static_cast<std::size_t>(*gpu->cuda_index), order.size());
    order.insert(order.begin() + static_cast<std::ptrdiff_t>(place), gpu);
  }
  return order;
}

Visibility cuda_visibility(const Inventory& inventory, const Environment& environment) {
  const bool by_address = lookup(environment, "CUDA_DEVICE_ORDER") == "PCI_BUS_ID";
  const std::vector<const Gpu*> gpus = runtime_order(inventory, Vendor::nvidia, by_address);
  const std::optional<std::string> value = lookup(environment, "CUDA_VISIBLE_DEVICES");

  Visibility seen;
  if (!value) {
    for (const Gpu* gpu : gpus) {
      for (Device& device : devices_of(*gpu)) seen.devices.push_back(std::move(device));
    }
    return seen;
  }

  const std::vector<std::string_view> entries = split(*value, ',');
  const bool uuids = is_uuid(entries.front());
  for (const std::string_view& entry : entries) {
    const bool last = &entry == &entries.back();
    if (last && entry.empty()) break;
    Match match = uuids ? match_uuid(entry, gpus) : match_index(entry, gpus);
    if (is_uuid(trim(entry)) != uuids && !trim(entry).empty() && &entry != entries.data()) {
      match = {.fault = "mixes indices with UUIDs"};
    } else if (is_uuid(trim(entry)) && !is_uuid(entry)) {
      match = {.fault = "starts with a blank"};
    }
    if (!match.fault.empty()) {
      seen.warnings.push_back(fmt::format("in CUDA_VISIBLE_DEVICES={}, {} {}, so CUDA ignores it{}",
                                          quote(*value), quote(entry), match.fault,
                                          last ? "" : " and all after it"));
      break;
    }
    for (Device& device : match.devices) {
      if (std::ranges::count(seen.devices, device) > 0) {
        return {.invalid = true,
                .warnings = {fmt::format(
                    "CUDA_VISIBLE_DEVICES={} names GPU {} twice, so CUDA shows no device at all",
                    quote(*value), device.label())}};
      }
      seen.devices.push_back(std::move(device));
    }
  }
  return seen;
}

}  // namespace moorage
