#pragma once

#include <map>
#include <string>
#include <vector>

#include "front/view/workers.hpp"
#include "job/machine/inventory.hpp"

namespace moorage::doctor {

/// Looks at this host's GPUs and this user's workers, as often as it is asked.
class Lookout {
 public:
  Lookout();

  /// `members` need no labels. Throws `Error` if the state directory cannot be used.
  [[nodiscard]] view::Snapshot look(std::vector<view::MemberPool> members = {});

 private:
  /// As `moorage devices` labels it on the process's machine; empty if that is not known.
  [[nodiscard]] std::string label_of(const std::string& uuid, const status::Process& process);

  bool simulated_ = false;
  /// Each is read once. This host's name is empty; the others are those that workers simulate.
  std::map<std::string, std::vector<Device>> machines_;
};

}  // namespace moorage::doctor
