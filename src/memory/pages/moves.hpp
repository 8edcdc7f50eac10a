#pragma once

#include <cstdint>
#include <vector>

namespace moorage::pages {

/// The address at which a page starts. Pages are all of one size, and aligned to it.
using PageId = std::uint64_t;

struct Moves {
  std::vector<PageId> in;  ///< To the GPU, the most urgent first.
  std::vector<PageId> out;
};

/// Why less was moved than was asked for.
enum class Obstacle : std::uint8_t {
  none,
  no_guard,      ///< Or the guard or the driver cannot show all the program's work.
  capture,       ///< A stream is being captured.
  endless_work,  ///< Queued work did not end in time.
  pinned,        ///< Another process or a network card can reach the pages.
  engine,        ///< A video, ray-tracing or graphics engine may be using any of them.
  full_host,
  full_device,
  driver,  ///< It failed a call. Nothing was lost.
};

struct Outcome {
  std::uint64_t bytes = 0;  ///< Of the pages that have changed stores, or gone back to the driver.
  Obstacle obstacle = Obstacle::none;
};

}  // namespace moorage::pages
