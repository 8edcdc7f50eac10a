#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "base/descriptor.hpp"
#include "job/machine/survey.hpp"

// A worker may take half a minute to reach its GPU, and until then the driver shows the GPU as
// idle. So a launcher claims its GPUs, and `--devices free` passes over claimed ones. A claim is
// the name of an abstract socket: every user of the machine sees it, it needs no file, and it goes
// when its process does. No data ever passes through these sockets.

namespace moorage {

/// Returns false only if another process has the name. `claim` holds it while it is open.
[[nodiscard]] bool claim_name(std::string_view name, Descriptor& claim);

/// One job's claims. A device that another job has claimed is shared, and stays that job's claim.
class Claims {
 public:
  Claims() = default;
  Claims(const Survey& survey, const std::vector<Device>& devices);
  Claims(Claims&&) = default;
  Claims& operator=(Claims&&) = default;

  /// For a process that is about to become its worker.
  void keep_across_exec() const;

 private:
  std::vector<Descriptor> names_;
};

/// The launcher that has claimed `device`, if any has.
[[nodiscard]] std::optional<Holder> claimant(const Survey& survey, const Device& device);

/// While it lives, no other launcher chooses among the free devices.
class Turn {
 public:
  Turn() = default;
  /// Waits for the turn, but not for ever: the launcher that has it may have been stopped.
  explicit Turn(const Survey& survey);

 private:
  Descriptor name_;
};

}  // namespace moorage
