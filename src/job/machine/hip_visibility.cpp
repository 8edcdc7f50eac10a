#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>

#include "base/text.hpp"
#include "job/machine/visibility.hpp"

namespace moorage {
namespace {

using Gpus = std::vector<const Gpu*>;

constexpr std::string_view kNoUuid = "GPU-XX";

/// ROCr trims, reads numbers as C does, and takes a unique UUID prefix in any case.
const Gpu* rocr_match(std::string_view entry, const Gpus& gpus) {
  const std::string text = lower(trim(entry));
  if (text.starts_with("gpu-")) {
    const auto matches = [&](const Gpu* gpu) {
      return text.size() > 4 && gpu->uuid != kNoUuid && lower(gpu->uuid).starts_with(text);
    };
    return std::ranges::count_if(gpus, matches) == 1 ? *std::ranges::find_if(gpus, matches)
                                                     : nullptr;
  }
  char* end = nullptr;
  const long index = std::strtol(text.c_str(), &end, 0);
  if (text.empty() || *end != '\0' || index < 0) return nullptr;
  return static_cast<std::size_t>(index) < gpus.size() ? gpus[static_cast<std::size_t>(index)]
                                                       : nullptr;
}

/// HIP takes only a plain decimal number, or the first UUID that starts with the exact text.
const Gpu* hip_match(std::string_view entry, const Gpus& gpus) {
  for (std::size_t index = 0; index < gpus.size(); ++index) {
    const std::string& uuid = gpus[index]->uuid;
    const bool by_uuid = entry.starts_with("GPU-") && uuid != kNoUuid && uuid.starts_with(entry);
    if (by_uuid || entry == std::to_string(index)) return gpus[index];
  }
  return nullptr;
}

struct Filter {
  std::string_view variable;
  const Gpu* (*match)(std::string_view, const Gpus&);
  bool duplicate_ends_list;
};

/// `source` says where `gpus` came from, for the warnings.
Gpus apply(const Filter& filter, const std::string& value, const Gpus& gpus,
           std::string_view source, std::vector<std::string>& warnings) {
  Gpus kept;
  const std::vector<std::string_view> entries = split(value, ',');
  for (const std::string_view& entry : entries) {
    const bool last = &entry == &entries.back();
    if (last && entry.empty()) break;
    const Gpu* gpu = filter.match(entry, gpus);
    const bool duplicate = std::ranges::count(kept, gpu) > 0;
    if (gpu != nullptr && !duplicate) {
      kept.push_back(gpu);
      continue;
    }
    const bool ends = !duplicate || filter.duplicate_ends_list;
    const std::string fault =
        duplicate ? "is a repeat"
                  : fmt::format("does not name one of the {} GPUs {}", gpus.size(), source);
    warnings.push_back(fmt::format("in {}={}, {} {}, so ROCm ignores it{}", filter.variable,
                                   quote(value), quote(entry), fault,
                                   ends && !last ? " and all after it" : ""));
    if (ends) break;
  }
  return kept;
}

}  // namespace

Visibility hip_visibility(const Inventory& inventory, const Environment& environment) {
  Visibility seen;
  Gpus gpus = runtime_order(inventory, Vendor::amd, false);
  std::string source = "of this machine";
  if (const auto value = lookup(environment, "ROCR_VISIBLE_DEVICES")) {
    gpus = apply({"ROCR_VISIBLE_DEVICES", rocr_match, true}, *value, gpus, source, seen.warnings);
    source = fmt::format("that ROCR_VISIBLE_DEVICES={} leaves and numbers from 0", quote(*value));
  }
  for (const std::string_view variable : {"HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"}) {
    if (const auto value = lookup(environment, variable)) {
      gpus = apply({variable, hip_match, false}, *value, gpus, source, seen.warnings);
      break;
    }
  }
  for (const Gpu* gpu : gpus) seen.devices.push_back({*gpu, std::nullopt});
  return seen;
}

}  // namespace moorage
