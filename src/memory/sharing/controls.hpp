#pragma once

#include <string>

#include "memory/pool/pool.hpp"

// What a user can tell a pool to do, from inside its process or from outside. Sizes are in bytes.
namespace moorage::peers {

// Each returns when it is done, with words for the state that it leaves. If it cannot be done it
// throws `Error`, with the obstacle and the remedy, and every block is as usable as before.
std::string trim_pool(pool::Pool& pool);
/// Any limit from `kMostBytes` up is none. Starts CUDA.
std::string limit_pool(pool::Pool& pool, std::uint64_t bytes);
std::string sleep_pool(pool::Pool& pool);
std::string wake_pool(pool::Pool& pool);
/// Starts CUDA.
void allow_overflow(pool::Pool& pool);
/// What a size of 100% means: the GPU's memory, divided among the workers that share it. Starts
/// CUDA.
[[nodiscard]] std::uint64_t part_of(pool::Pool& pool);

// For taking turns, of a started pool. An obstacle only leaves pages where they are.

/// Whether the program has agreed to lose live pages, and they can be moved. It never waits.
[[nodiscard]] bool can_page_out(pool::Pool& pool);
/// Whether it has given up pages, to sleep or to a neighbour, and not yet come back for them.
[[nodiscard]] bool is_displaced(const pool::Pool& pool);
/// If it `is_urgent`, it waits as long for queued work as a sleep does.
void page_out(pool::Pool& pool, std::uint64_t bytes, bool is_urgent);
/// What it has on the host although its limit has room for it. It never waits.
[[nodiscard]] std::uint64_t wanted_back(pool::Pool& pool);
void bring_home(pool::Pool& pool);

}  // namespace moorage::peers
