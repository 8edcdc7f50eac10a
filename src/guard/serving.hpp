#pragma once

#include "driver/link/memory_server.hpp"
#include "guard/driver.hpp"
#include "guard/lifetime.hpp"

// Offering the program's memory calls to the pool before the driver.

namespace moorage::guard {

/// Set while the thread's calls are the pool's own: the first by the guard, the second by the pool.
inline constinit thread_local bool is_in_server = false;
inline constinit thread_local bool is_pool_thread = false;

/// Null again in a child that is forked after CUDA started.
inline constinit std::atomic<const MemoryServer*> memory_server{};

/// As `GuardLink::serve_with`.
void serve_with(const MemoryServer* server) noexcept;
/// Loads the pool's library, once, if MOORAGE_SHARE lists `native`. The library then calls
/// `serve_with`. Call it before the program can allocate, with no lock held.
void load_server() noexcept;
/// A context has opened: loads the server, and has it ask the loader for all that it needs. While a
/// constructor keeps the loader busy, the driver serves the program instead.
void prepare_server() noexcept;
/// Tries that again, if the loader was busy.
void prepare_server_if_late() noexcept;
/// Loads it whatever is shared: only it can open the handle of another process's pool.
void load_server_to_import() noexcept;

[[nodiscard, gnu::always_inline]] inline bool is_pools_call() {
  return is_in_server || is_pool_thread;
}

[[nodiscard, gnu::always_inline]] inline const MemoryServer* server_to_ask() {
  return is_pools_call() ? nullptr : memory_server.load(std::memory_order_acquire);
}

template <auto Member, typename... Arguments>
[[gnu::always_inline]] inline CUresult ask(const MemoryServer* server, Arguments... arguments) {
  if (server == nullptr) return kNotServed;
  is_in_server = true;
  const CUresult result = (server->*Member)(arguments...);
  is_in_server = false;
  return result;
}

/// The behaviour of a driver function whose arguments the server takes as they are.
template <auto Member>
struct Served;
template <typename... Arguments, CUresult (*MemoryServer::*Member)(Arguments...) noexcept>
struct Served<Member> {
  static CUresult call(CUresult (*real)(Arguments...), Arguments... arguments) {
    const CUresult result = ask<Member>(server_to_ask(), arguments...);
    return result != kNotServed ? result : note_result(pass_on(real, arguments...));
  }
};

}  // namespace moorage::guard
