#pragma once

#include <cstdint>
#include <vector>

namespace moorage::paging {

/// Mixes a value into a hash.
[[nodiscard]] constexpr std::uint64_t mixed(std::uint64_t hash, std::uint64_t value) {
  hash = (hash ^ value) * 0x9E3779B97F4A7C15U;
  return hash ^ (hash >> 29);
}

/// Finds where a sequence of tokens has been before: the earlier place that agrees with the present
/// for longest. Loops within loops need the longest agreement, or only the inner one is found.
class Repetition {
 public:
  /// Each token belongs to a step, and steps never decrease.
  void add(std::uint64_t token, std::uint64_t step);

  /// The steps since that place. Zero if there is none.
  [[nodiscard]] std::uint64_t period() const { return period_; }
  /// About how many of the latest tokens agree with it.
  [[nodiscard]] std::uint64_t agreement() const { return agreement_; }

 private:
  struct Entry {
    std::uint64_t token = 0;
    std::uint64_t step = 0;
    std::uint64_t prefix = 0;  ///< The hash of all tokens up to this one.
  };
  /// Where a run of tokens last ended.
  struct Slot {
    std::uint32_t check = 0;
    std::uint32_t position = 0;  ///< Its low bits.
  };

  [[nodiscard]] Entry& at(std::uint64_t position) { return ring_[position % ring_.size()]; }
  void follow();
  void look_for_longer();

  std::vector<Entry> ring_;
  std::vector<Slot> slots_;
  std::uint64_t latest_ = 0;    ///< Positions start at one.
  std::uint64_t distance_ = 0;  ///< In tokens.
  std::uint64_t agreement_ = 0;
  std::uint64_t period_ = 0;
};

}  // namespace moorage::paging
