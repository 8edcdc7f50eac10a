#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "memory/paging/history.hpp"

namespace moorage::paging {

/// One launch that was timed while some of its memory was on the host.
struct Sample {
  Kind kind = 0;
  double host_bytes = 0;
  double device_bytes = 0;
  double seconds = 0;
  /// The launch call itself took most of that time, as when the driver loads the kernel.
  bool was_slow_to_queue = false;
};

/// How many passes each kind of launch makes over its operands. Arguments do not tell: a sum reads
/// its operand once, and a matrix product tens of times. So a kind is taken to make one pass until
/// it has been timed on host pages. It knows only numbers.
class KernelCosts {
 public:
  /// `function` is any number that stands for the kernel or graph.
  [[nodiscard]] Kind of(std::uint64_t function, std::uint64_t grid_blocks,
                        std::span<const Touch> touches);
  [[nodiscard]] std::span<const float> passes() const { return passes_; }

  /// Whether to time this launch. If so, `learn` or `give_up` must follow.
  [[nodiscard]] bool begin_sample(Kind kind);
  /// `link_rate` is in bytes a second.
  void learn(const Sample& sample, double link_rate);
  void give_up(Kind kind) { --records_[kind].pending; }
  /// Whether nothing is known of it yet, but soon will be.
  [[nodiscard]] bool is_being_tried(Kind kind) const {
    return records_[kind].pending > 0 && records_[kind].accepted == 0 && records_[kind].tries < 2;
  }

 private:
  struct Record {
    std::uint32_t launches = 0;
    std::uint32_t pending = 0;
    std::uint32_t tries = 0;
    std::uint32_t accepted = 0;
    // Fading sums: the bytes that crossed the link, and the operands' bytes on the host.
    double crossed = 0;
    double named = 0;
  };

  std::unordered_map<std::uint64_t, Kind> by_key_;
  std::vector<Record> records_{1};
  std::vector<float> passes_{1.0F};
};

}  // namespace moorage::paging
