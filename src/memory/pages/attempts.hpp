#pragma once

#include <fmt/core.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <thread>
#include <type_traits>

#include "base/files.hpp"
#include "driver/gpu/copy_stream.hpp"

// How the driver is called while live data is at stake. A call fails by throwing `CudaError` or by
// returning false. An error that breaks the context is always thrown on.
namespace moorage::pages {

/// False if the call fails.
template <typename Call>
bool attempt(Call call) try {
  if constexpr (std::is_void_v<std::invoke_result_t<Call>>) {
    call();
    return true;
  } else {
    return call();
  }
} catch (const CudaError& error) {
  if (gpu::is_lasting(error)) throw;
  return false;
}

/// Repeats a call without which the data at `address` is lost. Ends the process if it never works.
template <typename Call>
void insist(std::uint64_t address, Call call) {
  constexpr int kMostTries = 200;
  for (int tries = 0; tries < kMostTries; ++tries) {
    if (attempt(call)) return;
    std::this_thread::sleep_for(std::chrono::microseconds{50 * tries});
  }
  write_quietly(
      STDERR_FILENO,
      fmt::format(
          "moorage: the driver keeps refusing to map the page at {:#x} again, so the program "
          "cannot go on. Run it with --memory device.\n",
          address));
  std::_Exit(1);
}

}  // namespace moorage::pages
