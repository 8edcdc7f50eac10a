#include "runtime/native/xla.hpp"

#include <cstdlib>
#include <map>

#include "driver/gpu/virtual_memory.hpp"
#include "driver/link/memory_server.hpp"

namespace moorage::native {
namespace {

/// Reserved addresses with no memory behind them: their sizes. The mutex of `Origins` guards it.
std::map<CUdeviceptr, std::uint64_t>& placeholders() {
  static auto* const instance = new std::map<CUdeviceptr, std::uint64_t>;
  return *instance;
}
constinit std::atomic<std::size_t> placeholder_count{0};

}  // namespace

CUresult answer_at_cap(Origin& origin, CUdeviceptr& address, std::uint64_t bytes) {
  const std::lock_guard lock{origins().mutex};
  if (!origin.has_cap_of(0)) return origin.admits(bytes) ? kNotServed : CUDA_ERROR_OUT_OF_MEMORY;

  // JAX's adapter sets this only where it chose the allocator, in place of one that has the cap.
  const std::uint64_t limit = origin.threshold();
  const bool is_capped = limit > 0 && std::getenv("MOORAGE_XLA_FRACTION_CAPS") != nullptr;
  origin.set_cap(is_capped ? limit : UINT64_MAX);
  if (bytes != limit) return origin.admits(bytes) ? kNotServed : CUDA_ERROR_OUT_OF_MEMORY;

  const std::uint64_t size = round_up(bytes, pool::kSmallestPage);
  const auto start = gpu::reserve_addresses(size, 0);
  if (!start) return CUDA_ERROR_OUT_OF_MEMORY;
  placeholders().emplace(address = *start, size);
  ++placeholder_count;
  return CUDA_SUCCESS;
}

bool free_placeholder(CUdeviceptr address) {
  if (placeholder_count == 0) return false;
  const std::lock_guard lock{origins().mutex};
  const auto entry = placeholders().extract(address);
  if (!entry) return false;
  --placeholder_count;
  gpu::free_addresses(address, entry.mapped());
  return true;
}

}  // namespace moorage::native
