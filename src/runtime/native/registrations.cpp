#include "runtime/native/registrations.hpp"

#include "runtime/native/answer.hpp"
#include "runtime/native/apparent.hpp"
#include "runtime/native/page_sharing.hpp"
#include "runtime/process/pools.hpp"

namespace moorage::native {
namespace {

/// The bits of the libraries that keep their freed memory when they run alone.
std::uint32_t clients_that_cache(pool::Pool& pool) {
  std::uint32_t bits = 0;
  for (const pool::Client& client : pool.clients().all()) {
    if (client.cache != pool::Cache::none) bits |= client.bit();
  }
  return bits;
}

}  // namespace

void pin_range(std::uint64_t address, std::uint64_t bytes, std::uint64_t* registration) {
  pool::Pool* const owner = runtime::pool_with_memory_at(address);
  if (owner == nullptr) return;
  std::uint32_t libraries = 0;
  bool has_blocks = false;
  // The caller may have widened its buffer to the host's pages, so other blocks may come first.
  std::uint64_t at = address;
  while (at - address < bytes && runtime::pool_with_memory_at(at) == owner) {
    const std::optional<pool::Region> region = pool::Pool::region_around(at);
    if (!region) {
      const bool is_in_lane = pool::lane_directory.find(at) != nullptr;
      at = round_up(at + 1, is_in_lane ? pool::RangeHeap::kUnit : pool::kSmallestPage);
      continue;
    }
    has_blocks = true;
    // An arena's run has no block, and is pinned with its free memory.
    if (region->block) libraries |= owner->clients().of_account(region->block->account).bit();
    if (const auto allocation = Apparent::around(at)) allocation->pin();
    at = round_up(region->extent.end, pool::RangeHeap::kUnit);
  }
  // Free memory may be a segment of any library that has a cache.
  const std::uint32_t owners = clients_that_cache(*owner) & (has_blocks ? libraries : UINT32_MAX);
  if (at == address || owners == 0) return;
  const pool::RegistrationId id = owner->registrations().add(
      {address, address + std::min(bytes, at - address)}, owners, registration != nullptr);
  if (registration != nullptr) *registration = id;
}

CUresult pin(CUdeviceptr address, std::size_t bytes, std::uint64_t* registration) noexcept {
  return answer([&] {
    pin_range(address, bytes, registration);
    const bool can_name_it = registration != nullptr && *registration == 0;
    pin_mappings({address, address + bytes}, can_name_it ? registration : nullptr);
    return kNotServed;
  });
}

CUresult deregister(std::uint64_t registration) noexcept {
  return answer([&] {
    unpin_mappings(registration);
    runtime::for_every_pool([&](pool::Pool& pool) {
      if (pool.has_started()) pool.registrations().remove(registration);
    });
    return kNotServed;
  });
}

}  // namespace moorage::native
