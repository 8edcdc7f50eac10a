#include "pool/shared_pools.hpp"

#include <fmt/core.h>

#include <cstdio>
#include <cstdlib>

#include "pool/process_state.hpp"
#include "pool/publication.hpp"

namespace moorage::pool {
namespace {

constexpr int kMostDevices = 128;
constinit std::array<std::atomic<Pool*>, kMostDevices> pools{};

std::uint64_t yield(int device, std::uint64_t bytes) noexcept {
  if (process_state() != ProcessState::running || device < 0 || device >= kMostDevices) return 0;
  try {
    Pool* pool = pools[static_cast<std::size_t>(device)].load();
    return pool == nullptr ? 0 : pool->yield(bytes);
  } catch (const std::exception&) {
    return 0;  // The caller reports its own shortage.
  }
}

void follow_peer(int device, int peer) noexcept try {
  if (process_state() == ProcessState::running) shared_pool(device).allow_peer(peer);
} catch (const std::exception& error) {
  std::fprintf(stderr, "moorage: GPU %d cannot use the pool of GPU %d: %s\n", peer, device,
               error.what());
}

void flush_logs() {
  if (process_state() == ProcessState::forked) return;
  for (const std::atomic<Pool*>& pool : pools) {
    if (pool.load() != nullptr) pool.load()->flush_log();
  }
}

}  // namespace

Pool& shared_pool(int device) {
  if (device < 0 || device >= kMostDevices) {
    throw RequestError{
        fmt::format("device {} is not a CUDA ordinal from 0 to {}", device, kMostDevices - 1)};
  }
  static std::once_flag once;
  std::call_once(once, [] {
    if (const GuardLink* guard = guard_link()) {
      guard->set_yield(yield);
      guard->set_peer_listener(follow_peer);
    }
    std::atexit(flush_logs);
  });
  std::atomic<Pool*>& slot = pools[static_cast<std::size_t>(device)];
  Pool* pool = slot.load();
  if (pool == nullptr) {
    auto fresh = std::make_unique<Pool>(PoolSettings::from_environment(device));
    if (slot.compare_exchange_strong(pool, fresh.get())) pool = fresh.release();
  }
  pool->follow_environment();
  publish_shared_pools();
  return *pool;
}

std::vector<Pool*> shared_pools() {
  std::vector<Pool*> all;
  for (const std::atomic<Pool*>& pool : pools) {
    if (pool.load() != nullptr) all.push_back(pool.load());
  }
  return all;
}

}  // namespace moorage::pool
