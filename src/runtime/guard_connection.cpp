#include "runtime/guard_connection.hpp"

#include <atomic>
#include <cstdio>
#include <mutex>
#include <utility>

#include "gpu/capture_gate.hpp"
#include "gpu/other_contexts.hpp"
#include "runtime/messages.hpp"
#include "runtime/paging_connection.hpp"
#include "runtime/pools.hpp"
#include "runtime/process_state.hpp"

namespace moorage::runtime {
namespace {

constexpr std::size_t kMostOutsideLibraries = 32;

std::uint64_t yield(int device, std::uint64_t bytes) noexcept try {
  pool::Pool* pool = process_state() == ProcessState::running ? find_shared_pool(device) : nullptr;
  if (pool == nullptr) return 0;
  const std::uint64_t released = pool->yield(bytes);
  return released + yield_live_pages(*pool, bytes);
} catch (const std::exception&) {
  return 0;  // The caller reports its own shortage.
}

void follow_peer(int device, int peer) noexcept try {
  if (process_state() == ProcessState::running) shared_pool(device).allow_peer(peer);
} catch (const std::exception& error) {
  std::fprintf(stderr, "moorage: GPU %d cannot use the pool of GPU %d: %s\n", peer, device,
               message_of(error).c_str());
}

void forget_streams() { for_every_pool(&pool::Pool::streams_may_have_ended); }

// The guard makes no report in a forked child. Host memory running out here ends the process.
// NOLINTBEGIN(bugprone-exception-escape)
constexpr ContextListener kContextListener{
    .opened =
        [](void* context, int device, bool is_green) noexcept {
          gpu::other_contexts().opened(static_cast<CUcontext>(context), device, is_green);
        },
    .closing =
        [](void* context) noexcept {
          forget_streams();
          gpu::other_contexts().closing(static_cast<CUcontext>(context));
        },
    .closed =
        [](void* context, bool is_gone) noexcept {
          gpu::other_contexts().closed(static_cast<CUcontext>(context), is_gone);
        },
    .capture_begins = []() noexcept { gpu::capture_gate().capture_begins(); },
    .capture_ended = []() noexcept { gpu::capture_gate().capture_ended(); },
    .stream_closing =
        [](void* stream) noexcept {
          for_every_pool(
              [&](pool::Pool& pool) { pool.stream_is_closing(static_cast<gpu::Stream>(stream)); });
        },
    .primary_reset =
        [](int device) noexcept {
          gpu::Context::note_reset(device);
          forget_streams();
        },
    .sees_all = [](bool does) noexcept { gpu::capture_gate().set_informed(does); }};
// NOLINTEND(bugprone-exception-escape)

}  // namespace

void connect_to_guard() {
  static std::once_flag once;
  std::call_once(once, [] {
    if (const GuardLink* guard = guard_link()) {
      gpu::OwnCalls::mark_threads_with(guard->mark_pool_thread);
      guard->set_yield(yield);
    }
    if (const GuardLinkV2* guard = guard_link_v2()) guard->listen(&kContextListener);
  });
}

void follow_peers() {
  // Threads that race here each hear of every peer, so none goes on before its pool is reachable.
  static constinit std::atomic<bool> is_following{false};
  static constinit thread_local bool is_hearing = false;
  if (is_following || std::exchange(is_hearing, true)) return;
  if (const GuardLink* guard = guard_link()) guard->set_peer_listener(follow_peer);
  is_following = true;
}

std::vector<OutsideUse> outside_use(int device) {
  std::vector<OutsideUse> uses;
  if (const GuardLink* guard = guard_link()) {
    uses.resize(kMostOutsideLibraries);
    uses.resize(guard->outside_use(device, uses.data(), uses.size()));
  }
  return uses;
}

}  // namespace moorage::runtime
