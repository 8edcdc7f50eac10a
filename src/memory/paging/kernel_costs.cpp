#include "memory/paging/kernel_costs.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace moorage::paging {
namespace {

/// Any more are taken to make one pass.
constexpr std::size_t kMostKinds = 1 << 16;
/// A kind is timed this often at first, and then once in `kSampleEvery` launches.
constexpr std::uint32_t kFirstSamples = 8;
constexpr std::uint32_t kSampleEvery = 16;
constexpr double kFading = 0.875;
/// A GPU's own memory is about this many times faster than its link.
constexpr double kDeviceSpeedUp = 50;
constexpr double kLaunchSeconds = 8e-6;
/// If less than this share of the operands is on the host, the kernel's own work blurs the time,
/// and only a result above `kClearlyMany` counts. A kind that is judged costly is not run on the
/// host again, so a single result needs to be as clear.
constexpr double kTellingShare = 0.25;
constexpr double kClearlyMany = 4;
constexpr double kFewestPasses = 0.05;

}  // namespace

Kind KernelCosts::of(std::uint64_t function, std::uint64_t grid_blocks,
                     std::span<const Touch> touches) {
  std::uint64_t largest = 0;
  std::uint64_t second = 0;
  for (const Touch& touch : touches) {
    second = std::max(second, touch.extent.size());
    if (second > largest) std::swap(second, largest);
  }
  std::uint64_t key = function;
  for (const std::uint64_t size : {grid_blocks, largest, second}) {
    key = mixed(key, static_cast<std::uint64_t>(std::bit_width(size)));
  }
  if (const auto found = by_key_.find(key); found != by_key_.end()) return found->second;
  if (records_.size() == kMostKinds) return 0;
  records_.emplace_back();
  passes_.push_back(1);
  return by_key_[key] = static_cast<Kind>(records_.size() - 1);
}

bool KernelCosts::begin_sample(Kind kind) {
  Record& record = records_[kind];
  ++record.launches;
  if (kind == 0 || (record.launches > kFirstSamples && record.launches % kSampleEvery != 0)) {
    return false;
  }
  ++record.pending;
  return true;
}

void KernelCosts::learn(const Sample& sample, double link_rate) {
  Record& record = records_[sample.kind];
  --record.pending;
  if (++record.tries == 1 && sample.was_slow_to_queue) return;
  const double crossed = std::max(
      (sample.seconds - kLaunchSeconds) * link_rate - sample.device_bytes / kDeviceSpeedUp, 0.0);
  const bool is_telling =
      sample.host_bytes >= kTellingShare * (sample.host_bytes + sample.device_bytes);
  if (!is_telling && crossed < kClearlyMany * sample.host_bytes) return;

  record.crossed = kFading * record.crossed + crossed;
  record.named = kFading * record.named + sample.host_bytes;
  const double passes = std::max(record.crossed / record.named, kFewestPasses);
  if (++record.accepted > 1 || passes >= kClearlyMany)
    passes_[sample.kind] = static_cast<float>(passes);
}

}  // namespace moorage::paging
