#pragma once

#include <algorithm>
#include <chrono>
#include <string>
#include <vector>

#include "contender.hpp"

// Each measurement prints one line of JSON.
namespace moorage::bench {

void measure_speed(std::string_view variant, const std::string& trace);
void measure_fit(std::string_view variant, const std::string& trace);
void measure_threads(std::string_view variant, unsigned threads, bool frees_elsewhere);
void measure_scale(std::string_view variant, std::size_t live_blocks);

/// Streams that last as long as the process; number zero is the default stream.
[[nodiscard]] std::vector<CUstream> streams_for(Contender& contender, std::size_t count);
void enter_context();

using Clock = std::chrono::steady_clock;
[[nodiscard]] inline double nanoseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::nano>{Clock::now() - start}.count();
}

[[nodiscard]] inline double quantile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  return values.at(static_cast<std::size_t>(share * static_cast<double>(values.size() - 1)));
}

}  // namespace moorage::bench
