#pragma once

#include <chrono>
#include <thread>

#include "driver/gpu/copy_stream.hpp"
#include "memory/paging/history.hpp"

// How the mover calls the driver. An error that breaks the context is always thrown on.
namespace moorage::paging {

/// Makes a call that may fail. False if it does.
template <typename Call>
bool attempt(Call call) try {
  return call();
} catch (const CudaError& error) {
  if (gpu::is_lasting(error)) throw;
  return false;
}

/// Repeats a call that must not fail. False if it never succeeds.
template <typename Call>
bool insist(Call call) {
  constexpr int kMostTries = 200;
  for (int tries = 0; tries < kMostTries; ++tries) {
    if (attempt(call)) return true;
    std::this_thread::sleep_for(std::chrono::microseconds{50 * tries});
  }
  return false;
}

[[noreturn]] void stop_for_lost_address(PageId address);

}  // namespace moorage::paging
