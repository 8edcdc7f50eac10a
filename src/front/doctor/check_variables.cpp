// Environment variables that hide GPUs, slow them down or do nothing.

#include <fmt/core.h>

#include <array>

#include "base/text.hpp"
#include "front/doctor/machine_checks.hpp"
#include "job/plan/selection.hpp"

namespace moorage::doctor {
namespace {

using Level = Check::Level;

struct Suspect {
  std::string_view name;
  std::string_view value;  ///< In lower case; empty for any.
  Level level;
  std::string_view effect;
};

constexpr std::string_view kMisspelt = "does nothing; the name is CUDA_VISIBLE_DEVICES";
constexpr std::string_view kTunesTorch =
    "tunes PyTorch's own allocator, which the shared pool replaces";

constexpr std::array kSuspects{
    Suspect{"CUDA_VISIBLE_DEVICE", "", Level::problem, kMisspelt},
    Suspect{"CUDA_VISIBLE_GPUS", "", Level::problem, kMisspelt},
    Suspect{"CUDA_VISIBILE_DEVICES", "", Level::problem, kMisspelt},
    Suspect{"cuda_visible_devices", "", Level::problem, kMisspelt},
    Suspect{"CUPY_ENABLE_SAM", "", Level::problem, "does nothing; CuPy now reads CUPY_ENABLE_UMP"},
    Suspect{"CUDA_LAUNCH_BLOCKING", "1", Level::note, "makes every kernel launch wait"},
    Suspect{"CUDA_MODULE_LOADING", "eager", Level::note,
            "loads every kernel into every context, which takes time and memory"},
    Suspect{"CUDA_INJECTION64_PATH", "", Level::note, "loads a tool into every CUDA program"},
    Suspect{"CUDA_MPS_PIPE_DIRECTORY", "", Level::note,
            "selects an MPS daemon, which numbers the GPUs its own way; name them by UUID"},
    Suspect{"NCCL_P2P_DISABLE", "1", Level::note, "keeps NCCL off NVLink"},
    Suspect{"PYTORCH_NO_CUDA_MEMORY_CACHING", "1", Level::note,
            "makes PyTorch's own allocator call the driver for every tensor"},
    Suspect{"PYTORCH_ALLOC_CONF", "", Level::note, kTunesTorch},
    Suspect{"PYTORCH_CUDA_ALLOC_CONF", "", Level::note, kTunesTorch},
    Suspect{"XLA_PYTHON_CLIENT_PREALLOCATE", "true", Level::note,
            "lets JAX take most of the GPU at once, out of the other libraries' reach"},
};

bool has_stubs(std::string_view search_path) {
  return std::ranges::any_of(split(search_path, ':'), [](std::string_view folder) {
    return folder.ends_with("/stubs") || folder.ends_with("/stubs/");
  });
}

}  // namespace

Checks check_variables(const Survey& found) {
  const Environment& environment = found.constraints.environment;
  Checks checks;
  const auto add = [&](Level level, std::string_view name, std::string_view effect) {
    checks.push_back({level, "variables",
                      fmt::format("{}={} {}", name, quote(*lookup(environment, name)), effect)});
  };

  const Visibility usable = usable_devices(found.inventory, environment);
  for (const std::string& warning : usable.warnings) {
    checks.push_back({Level::problem, "variables", warning});
  }
  const std::size_t all = devices_of(found.inventory).size();
  for (const char* name : {"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"}) {
    if (!environment.contains(name) || usable.devices.size() == all) continue;
    add(usable.devices.empty() ? Level::problem : Level::note, name,
        fmt::format("leaves {} of {} devices", usable.devices.size(), all));
  }
  if (has_stubs(lookup(environment, "LD_LIBRARY_PATH").value_or(""))) {
    add(Level::problem, "LD_LIBRARY_PATH",
        "has a toolkit's stubs folder, whose empty driver can hide the real one");
  }
  for (const Suspect& suspect : kSuspects) {
    const auto value = lookup(environment, suspect.name);
    if (value && (suspect.value.empty() || lower(trim(*value)) == suspect.value)) {
      add(suspect.level, suspect.name, suspect.effect);
    }
  }
  if (checks.empty()) checks.push_back({Level::ok, "variables", "none is suspect"});
  return checks;
}

}  // namespace moorage::doctor
