#pragma once

#include <optional>
#include <string>

#include "base/system_files.hpp"
#include "job/machine/survey.hpp"

namespace moorage {

enum class Detail {
  launch,    ///< Skips what is slow and cannot change where workers go.
  ordinals,  ///< With CUDA's own order, for workers that keep the environment's.
  full,      ///< With network cards, and CUDA's own order.
};

/// This host, or the simulated machine that this process runs on; never starts CUDA here.
/// With `machine`, a built-in name or a file, describes that instead and asks no driver.
[[nodiscard]] Survey survey(Detail detail, const std::optional<std::string>& machine = {});

/// As `survey`, but throws `RequestError` with `no_gpu_message` if there is no GPU.
[[nodiscard]] Survey survey_gpus(Detail detail, const std::optional<std::string>& machine = {});
/// Says why, and points to `simulate`.
[[nodiscard]] std::string no_gpu_message(const Survey& found);

/// Fills in a GPU's NUMA node and CPUs where its driver gave none.
void locate(Gpu& gpu, const Inventory& inventory, const SystemFiles& files);

}  // namespace moorage
