#pragma once

#include <vector>

#include "memory/pool/pool.hpp"
#include "memory/sharing/neighbourhood.hpp"

// This process's view of the same user's other ones. All but the first need CUDA started.
namespace moorage::peers {

/// As the environment named it at the first call.
[[nodiscard]] const Neighbourhood& neighbourhood();

/// The other processes' pools that hold memory on a CUDA ordinal, the largest first.
[[nodiscard]] std::vector<Card> neighbours_on(int device);
/// A space and a sentence that names the user's other programs on a CUDA ordinal, or the other
/// pools than its own that hold host memory. Nothing if there are none.
[[nodiscard]] std::string programs_on(int device);
[[nodiscard]] std::string programs_on_host(int device);

/// What the other programs on a CUDA ordinal would give to one that takes turns with them.
[[nodiscard]] std::uint64_t spare_on(int device);
/// What a shared `pool` counts as free on top of `Pool::available`: the cache that it has given up
/// and may have again, and if it takes turns, `spare_on`. Another program's cache never counts, so
/// the figure does not move as that program works and rests.
[[nodiscard]] std::uint64_t on_offer_to(pool::Pool& pool);
/// Adds the loans to the statistics of a shared `pool`.
[[nodiscard]] moorage_stats shared_stats(pool::Pool& pool);

/// Whether another of the user's pools is on that GPU.
[[nodiscard]] bool has_neighbours(int device);

/// What the driver says is free. Opens the context.
[[nodiscard]] std::uint64_t free_on(const gpu::Device& device);
/// Asked for beyond a need. A nearly full driver gives less than it shows as free.
[[nodiscard]] std::uint64_t margin_on(const gpu::Device& device);
/// What the GPU would have to free for a started pool to take `bytes`.
[[nodiscard]] std::uint64_t lacking_for(pool::Pool& pool, std::uint64_t bytes);

}  // namespace moorage::peers
