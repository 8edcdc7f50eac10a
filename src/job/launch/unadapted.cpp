#include "job/launch/unadapted.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.hpp"

namespace moorage {
namespace {

/// Whether PyTorch's `settings` had them on.
bool turn_off_expandable_segments(std::string& settings) {
  bool were_on = false;
  std::vector<std::string> entries;
  for (const std::string_view entry : split(settings, ',')) {
    const auto parts = split(entry, ':');
    const bool is_on =
        parts.size() == 2 && trim(parts[0]) == "expandable_segments" && trim(parts[1]) == "True";
    entries.emplace_back(is_on ? "expandable_segments:False" : entry);
    were_on = were_on || is_on;
  }
  settings = join(entries, ",");
  return were_on;
}

}  // namespace

std::vector<std::string> make_up_for_adapters(Environment& environment) {
  const std::string share = lookup(environment, "MOORAGE_SHARE").value_or("none");
  if (share == "none") return {};
  if (std::ranges::count(split(share, ','), "native") == 0) {
    return {fmt::format(
        "this installation has no Python adapters, so {} will not use the pool; keep the guard on "
        "and give --share all, or install moorage with pip",
        share)};
  }

  // Expandable segments map their own pages, and those can be neither managed nor system memory.
  const auto memory = lookup(environment, "MOORAGE_MEMORY");
  if (memory != "managed" && memory != "system") return {};
  std::vector<std::string> warnings;
  for (const char* name : {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"}) {
    const auto found = environment.find(name);
    if (found == environment.end() || !turn_off_expandable_segments(found->second)) continue;
    warnings.push_back(fmt::format(
        "expandable segments are turned off in {}, so that the pool's mode applies", name));
  }
  return warnings;
}

}  // namespace moorage
