#pragma once

#include <optional>
#include <vector>

#include "memory/sharing/controls.hpp"
#include "memory/sharing/own_card.hpp"

namespace moorage::peers {

/// How a shared pool deals with the user's other processes.
struct SharingSettings {
  std::optional<std::chrono::duration<double>> sleep_after;
  std::optional<std::chrono::duration<double>> deep_sleep_after;
  Priority priority = Priority::normal;
  /// How long the program may keep an equal waiting while it works.
  std::chrono::duration<double> turn{10};
  std::vector<HostBound> host_bounds;
  DeepSleep (*sleep_deeply)() = nullptr;  ///< Of the whole process.
  void (*after_command)() = [] {};        ///< Called before a user's command is answered.
};

}  // namespace moorage::peers
