#pragma once

#include "runtime/native/origins.hpp"

// JAX reaches the pool through XLA's `cuda_async` allocator, which differs from its default in two
// ways. It reports a limit only if it may begin by taking that much and freeing it again, and it
// does not keep to the limit. It does set its mempool's release threshold to it.
namespace moorage::native {

/// For an allocation that its origin does not admit. kNotServed if it may go ahead after all.
[[nodiscard]] CUresult answer_at_cap(Origin& origin, CUdeviceptr& address, std::uint64_t bytes);
/// False unless XLA's first allocation got that address.
[[nodiscard]] bool free_placeholder(CUdeviceptr address);

}  // namespace moorage::native
