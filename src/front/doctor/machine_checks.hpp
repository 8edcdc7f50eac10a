#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "job/machine/survey.hpp"

namespace moorage::doctor {

struct Check {
  enum class Level { ok, note, problem };

  Level level{};
  std::string topic;
  std::string text;
};
using Checks = std::vector<Check>;

[[nodiscard]] std::string_view name_of(Check::Level level);

struct MachineChecks {
  std::string name;
  bool simulated = false;
  Checks checks;

  [[nodiscard]] std::size_t problems() const {
    return static_cast<std::size_t>(
        std::ranges::count(checks, Check::Level::problem, &Check::level));
  }
};

/// Everything that `moorage doctor` looks at. It does not start CUDA in this process.
[[nodiscard]] MachineChecks check_machine(const std::optional<std::string>& commons);

// Each is in a file of its own.
[[nodiscard]] Checks check_gpus(const Survey& found);
[[nodiscard]] Checks check_variables(const Survey& found);
[[nodiscard]] Checks check_features();
[[nodiscard]] Checks check_bridges();

/// One of the features: whether this installation can be mounted in an image.
[[nodiscard]] Check check_containers();

}  // namespace moorage::doctor
