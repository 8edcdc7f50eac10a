#include "pool/page_store.hpp"

#include <fmt/core.h>

#include <cstdio>

#include "base/bytes.hpp"
#include "pool/chunk_store.hpp"
#include "pool/mapped_store.hpp"

namespace moorage::pool {

std::unique_ptr<PageStore> PageStore::open(const Device& device, const PoolSettings& settings,
                                           StoreCounters& counters) {
  const bool can_map =
      device.attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) != 0;
  if (settings.memory == MOORAGE_MEMORY_OVERFLOW && !can_map) {
    throw RequestError{
        "memory mode 'overflow' needs CUDA virtual memory, which this driver lacks; "
        "use 'managed' or 'device'"};
  }
  if (can_map &&
      (settings.memory == MOORAGE_MEMORY_DEVICE || settings.memory == MOORAGE_MEMORY_OVERFLOW)) {
    return std::make_unique<MappedStore>(device, settings, counters);
  }
  return std::make_unique<ChunkStore>(ChunkSource::open(device, settings, counters), counters);
}

void announce_overflow(const Device& device, std::uint64_t held_bytes, std::uint64_t host_limit) {
  const std::string notice = fmt::format(
      "moorage: the pool is full at {} on cuda:{}; further data goes to host memory, up to {}. "
      "Kernels reach it over the host link, which on PCIe is some 60 times slower.\n",
      format_bytes(held_bytes), device.ordinal(), format_bytes(host_limit));
  std::fputs(notice.c_str(), stderr);
}

}  // namespace moorage::pool
