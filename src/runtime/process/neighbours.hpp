#pragma once

#include <vector>

#include "memory/pool/pool.hpp"
#include "memory/sharing/neighbourhood.hpp"

// This process's view of the same user's other ones. All but the first need CUDA started.
namespace moorage::runtime {

/// As the environment named it at the first call.
[[nodiscard]] const peers::Neighbourhood& neighbourhood();

/// The other processes' pools that hold memory on a CUDA ordinal, the largest first.
[[nodiscard]] std::vector<peers::Card> neighbours_on(int device);
/// The same for those that hold host memory, on any GPU.
[[nodiscard]] std::vector<peers::Card> neighbours_on_host(int device);

/// The bytes that idle programs on a CUDA ordinal would lend.
[[nodiscard]] std::uint64_t spare_on(int device);
/// The bytes that `pool` could have on top of `Pool::available`, because idle programs would lend
/// them. A busy program's idle pages do not count: whoever sizes itself by them would starve it.
[[nodiscard]] std::uint64_t on_offer_to(pool::Pool& pool);

/// The driver has failed a call for lack of `bytes`, which is zero if they are not known. Asks the
/// neighbours for what the GPU still lacks. True if it may have more room now.
bool borrow_for_driver(int device, std::uint64_t bytes);
/// Whether another of the user's pools is on that GPU.
[[nodiscard]] bool has_neighbours(int device);

/// Asked for beyond a need. A nearly full driver gives less than it shows as free.
[[nodiscard]] std::uint64_t margin_on(const gpu::Device& device);
/// What the GPU would have to free for a started pool to take `bytes`.
[[nodiscard]] std::uint64_t lacking_for(pool::Pool& pool, std::uint64_t bytes);

}  // namespace moorage::runtime
