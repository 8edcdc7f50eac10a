#pragma once

#include <memory>
#include <vector>

#include "memory/pool/pool.hpp"

namespace moorage::runtime {

/// The process's pool for a CUDA ordinal. It follows the environment until it starts. It is never
/// destroyed: objects may free into it at any time during exit.
[[nodiscard]] pool::Pool& shared_pool(int device);
/// Null if nobody has asked for it yet.
[[nodiscard]] pool::Pool* find_shared_pool(int device);
[[nodiscard]] std::vector<pool::Pool*> shared_pools();
/// Also for the idle pages of a shared pool, which stay mapped after they have left their lane.
/// Null for any other memory.
[[nodiscard]] pool::Pool* pool_with_memory_at(std::uint64_t address);
[[nodiscard]] bool is_shared(const pool::Pool& pool);

[[nodiscard]] std::unique_ptr<pool::Pool> create_separate_pool(const pool::Settings& settings);
/// Waits for the device. Throws, with nothing changed, if that cannot be done.
void destroy_separate_pool(pool::Pool& pool);

/// Shared and separate ones. None is destroyed meanwhile.
void for_every_pool(const std::function<void(pool::Pool&)>& action);

}  // namespace moorage::runtime
