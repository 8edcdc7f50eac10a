#pragma once

#include <cstdint>
#include <vector>

#include "pool/lane.hpp"

namespace moorage::pool {

/// A lane's free pages, kept out of its heap while we wait for their work to finish. In the heap,
/// any small free beside them would give them its newer epoch, and the wait would be for nothing.
/// Needs the pool's mutex throughout, and the lane unlocked. What is not removed goes back.
class SetAside {
 public:
  SetAside(Lane& lane, std::uint64_t page_bytes);
  SetAside(const SetAside&) = delete;
  SetAside& operator=(const SetAside&) = delete;
  ~SetAside();

  [[nodiscard]] Lane& lane() const { return lane_; }
  [[nodiscard]] std::uint64_t newest_epoch() const;
  /// Takes the pages whose work is known to have finished out of the lane.
  [[nodiscard]] std::vector<Extent> remove_idle();

 private:
  Lane& lane_;
  std::vector<Range*> ranges_;
};

}  // namespace moorage::pool
