#include "runtime/native/registrations.hpp"

#include "runtime/native/answer.hpp"
#include "runtime/native/apparent.hpp"
#include "runtime/process/pools.hpp"

namespace moorage::native {
namespace {

/// Also for idle pages, which are in no lane.
pool::Pool* pool_with_memory_at(std::uint64_t address) {
  if (const pool::Lane* lane = pool::lane_directory.find(address)) return &lane->pool();
  for (pool::Pool* pool : runtime::shared_pools()) {
    if (pool->has_started() && pool->table().holds(address)) return pool;
  }
  return nullptr;
}

/// The library in whose cache a block would stay after its free, alone. Null for the others: what
/// the driver would have freed, and an arena's run, which is pinned with its free memory.
const pool::Client* library_that_caches(const pool::Region& region) {
  if (!region.block) return nullptr;
  const auto* client =
      reinterpret_cast<const pool::Client*>(pool::Pool::describe(region.extent.start).client);
  if (client == nullptr) return nullptr;
  // Numba has no cache. JAX has one, and calls the driver for each block only under moorage.
  const bool caches = region.block->tag == 0 ? client->name != "numba" : client->name == "jax";
  return caches ? client : nullptr;
}

}  // namespace

void pin_range(std::uint64_t address, std::uint64_t bytes, std::uint64_t* registration) {
  pool::Pool* const owner = pool_with_memory_at(address);
  if (owner == nullptr) return;
  std::uint32_t libraries = 0;
  bool has_blocks = false;
  // The caller may have widened its buffer to the host's pages, so other blocks may come first.
  std::uint64_t at = address;
  while (at - address < bytes && pool_with_memory_at(at) == owner) {
    const std::optional<pool::Region> region = pool::Pool::region_around(at);
    if (!region) {
      const bool is_in_lane = pool::lane_directory.find(at) != nullptr;
      at = round_up(at + 1, is_in_lane ? pool::RangeHeap::kUnit : pool::kSmallestPage);
      continue;
    }
    has_blocks = true;
    if (const pool::Client* library = library_that_caches(*region)) libraries |= library->bit();
    if (const auto allocation = Apparent::around(at)) allocation->pin();
    at = round_up(region->extent.end, pool::RangeHeap::kUnit);
  }
  if (at == address || (has_blocks && libraries == 0)) return;
  const pool::RegistrationId id =
      owner->registrations().add({address, address + std::min(bytes, at - address)},
                                 has_blocks ? libraries : pool::kAnyOwner, registration != nullptr);
  if (registration != nullptr) *registration = id;
}

CUresult pin(CUdeviceptr address, std::size_t bytes, std::uint64_t* registration) noexcept {
  return answer([&] {
    pin_range(address, bytes, registration);
    return kNotServed;
  });
}

CUresult deregister(std::uint64_t registration) noexcept {
  return answer([&] {
    runtime::for_every_pool([&](pool::Pool& pool) {
      if (pool.has_started()) pool.registrations().remove(registration);
    });
    return kNotServed;
  });
}

}  // namespace moorage::native
