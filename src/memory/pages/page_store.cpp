#include "memory/pages/page_store.hpp"

#include "memory/pages/chunk_store.hpp"
#include "memory/pages/mapped_store.hpp"

namespace moorage::pool {

std::unique_ptr<PageStore> PageStore::open(const gpu::Device& device, const Settings& settings,
                                           Budget& budget) {
  const moorage_memory memory = settings.memory;
  const bool can_map = device.abilities().maps_pages;
  if (settings.uses_host_pages() && !can_map) {
    throw RequestError{
        "memory modes 'overflow' and 'paged' need CUDA virtual memory, which this driver lacks; "
        "use 'managed' or 'device'"};
  }
  if (can_map && (memory == MOORAGE_MEMORY_DEVICE || settings.uses_host_pages())) {
    return std::make_unique<MappedStore>(device, budget, settings.has_pager);
  }
  return std::make_unique<ChunkStore>(ChunkSource::open(device, memory, budget), budget);
}

void PageStore::give_back(Extent pages) {
  idle_[Tier::device].insert(pages);
  for (const Extent& run : table_.on_host(pages)) {
    idle_[Tier::device].remove(run);
    idle_[Tier::host].insert(run);
  }
}

bool PageStore::stock(std::uint64_t bytes) {
  const auto pages = take({}, bytes, Reach::device);
  if (!pages) return false;
  for (const Extent& extent : *pages) give_back(extent);
  return true;
}

std::vector<Extent> PageStore::remove_idle(Extent pages) {
  std::vector<Extent> removed = idle_[Tier::device].remove(pages);
  for (const Extent& extent : idle_[Tier::host].remove(pages)) removed.push_back(extent);
  return removed;
}

}  // namespace moorage::pool
