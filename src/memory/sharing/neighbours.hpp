#pragma once

#include <vector>

#include "memory/pool/pool.hpp"
#include "memory/sharing/neighbourhood.hpp"

// This process's view of the same user's other ones. All but the first need CUDA started.
namespace moorage::peers {

/// As the environment named it at the first call.
[[nodiscard]] const Neighbourhood& neighbourhood();

/// The id on the card of this process's shared pool for a CUDA ordinal.
[[nodiscard]] std::uint64_t own_card_id(int device);

/// The other processes' pools that hold memory on a CUDA ordinal, the largest first.
[[nodiscard]] std::vector<Card> neighbours_on(int device);
/// A space and a sentence that names the user's other programs on a CUDA ordinal, or the other
/// pools than its own that hold host memory. Nothing if there are none.
[[nodiscard]] std::string programs_on(int device);
[[nodiscard]] std::string programs_on_host(int device);

/// The bytes that idle programs on a CUDA ordinal would lend.
[[nodiscard]] std::uint64_t spare_on(int device);
/// The bytes that a shared `pool` could have on top of `Pool::available`, because idle programs
/// would lend them. A busy program's idle pages do not count: whoever sizes itself by them would
/// starve it.
[[nodiscard]] std::uint64_t on_offer_to(pool::Pool& pool);

/// Whether another of the user's pools is on that GPU.
[[nodiscard]] bool has_neighbours(int device);

/// What the driver says is free. Opens the context.
[[nodiscard]] std::uint64_t free_on(const gpu::Device& device);
/// Asked for beyond a need. A nearly full driver gives less than it shows as free.
[[nodiscard]] std::uint64_t margin_on(const gpu::Device& device);
/// What the GPU would have to free for a started pool to take `bytes`.
[[nodiscard]] std::uint64_t lacking_for(pool::Pool& pool, std::uint64_t bytes);

}  // namespace moorage::peers
