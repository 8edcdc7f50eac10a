#pragma once

#include <atomic>

#include "runtime/native/origins.hpp"

// Working out which pool, client and origin serve a call takes several driver calls, so each thread
// remembers its answers.
namespace moorage::native {

/// What decides where an allocation goes.
struct Call {
  const char* library = nullptr;
  gpu::Stream stream = nullptr;    ///< MOORAGE_STREAM_ANY for cuMemAlloc.
  CUmemoryPool mempool = nullptr;  ///< Null for the device's current one.
  CUcontext context = nullptr;     ///< The current one, unless the stream is a created one.

  bool operator==(const Call&) const = default;
};

struct Route {
  Call call;
  std::uint64_t edition = 0;
  const pool::Client* client = nullptr;  ///< Null if the driver is to serve the call.
  Origin* origin = nullptr;
  pool::Tag tag = 0;
};

/// Raised whenever a handle in a `Call` may come to mean something else.
inline constinit std::atomic<std::uint64_t> routes_edition{1};

/// May start the pool, and throws what that does.
[[nodiscard]] Route find_route(const Call& call);

[[nodiscard, gnu::always_inline]] inline const Route& route_for(const Call& call) {
  static constinit thread_local std::array<Route, 16> known{};
  const auto key =
      reinterpret_cast<std::uint64_t>(call.stream) ^ reinterpret_cast<std::uint64_t>(call.library);
  Route* entry = &known[key * 0x9E3779B97F4A7C15U >> 60];
  asm("" : "+r"(entry));  // Or the compiler calls __tls_get_addr again for each use.
  Route& route = *entry;
  if (route.edition != routes_edition.load(std::memory_order_acquire) || route.call != call)
      [[unlikely]] {
    route = find_route(call);
  }
  return route;
}

}  // namespace moorage::native
