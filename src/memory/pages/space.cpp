#include "memory/pages/space.hpp"

#include <algorithm>

namespace moorage::pages {

Space::~Space() {
  for (const Store store : kStores) gpu::if_possible([&] { release_spares(store); });
}

/// Threads make host memory in turn. One could otherwise find no room, while another was making
/// the very spare that it needs.
std::unique_lock<Mutex<Rank::host_pages>> Space::turn_to_make(Store store) {
  if (store != Store::host) return {};
  return std::unique_lock{making_host_memory_};
}

std::optional<Memory> Space::make(Store store, std::uint64_t bytes, bool heeds_limit,
                                  const Create& create) {
  {
    const std::lock_guard lock{mutex_};
    if (heeds_limit && uncounted_[store] + bytes > budget_.allowed(store)) return std::nullopt;
    uncounted_[store] += bytes;
  }
  bool is_claimed = false;
  const auto undo = [&] {
    if (is_claimed) budget_.host_ledger.release(bytes);
    const std::lock_guard lock{mutex_};
    uncounted_[store] -= bytes;
  };
  try {
    is_claimed = store == Store::host && budget_.host_ledger.claim(bytes);
    if (is_claimed || store != Store::host) {
      const auto handle =
          create ? create() : gpu::create_page(device_, kTraits[store].location, bytes);
      if (handle) return Memory{*handle, bytes, store, bool{create}};
    }
  } catch (const std::exception&) {
    undo();
    throw;
  }
  undo();
  return std::nullopt;
}

std::optional<Memory> Space::make_part(Store store) {
  const auto turn = turn_to_make(store);
  return make(store, kSmallestPage, false);
}

void Space::count(const Memory& memory) {
  const std::lock_guard lock{mutex_};
  uncounted_[memory.store] -= memory.bytes;
  budget_.add(memory.store, memory.bytes);
}

bool Space::stock(Store store, std::uint64_t bytes) {
  if (spare_bytes(store) >= bytes) return true;
  for (std::uint64_t left = budget_.room(store, page_bytes());; left -= page_bytes()) {
    const auto turn = turn_to_make(store);
    if (spare_bytes(store) >= bytes) return true;
    const std::optional<Memory> page = left > 0 ? make(store, page_bytes(), true) : std::nullopt;
    if (!page) return false;
    count(*page);
    put(*page);
  }
}

std::optional<Memory> Space::take(Store store, std::uint64_t bytes) {
  const auto spare = [&] { return bytes == page_bytes() ? take_spare(store) : std::nullopt; };
  if (const std::optional<Memory> page = spare()) return page;
  const auto turn = turn_to_make(store);
  if (const std::optional<Memory> page = spare()) return page;
  const auto lacking = [&] { return excess(bytes, budget_.room(store, kSmallestPage)); };
  if (const std::uint64_t short_by = lacking(); short_by > 0) {
    if (short_by > spare_bytes(store)) return std::nullopt;
    release_spares(store, excess(spare_bytes(store), short_by));
    if (lacking() > 0) return std::nullopt;
  }
  const std::optional<Memory> memory = make(store, bytes, true);
  if (memory) count(*memory);
  return memory;
}

std::optional<Memory> Space::adopt(std::uint64_t bytes, bool heeds_limit, const Create& create) {
  const std::optional<Memory> memory = make(Store::device, bytes, heeds_limit, create);
  if (memory) count(*memory);
  return memory;
}

std::optional<Memory> Space::take_spare(Store store, std::optional<PageId> copy_of) {
  const std::lock_guard lock{mutex_};
  std::vector<Spare>& spares = spares_[store];
  const auto found =
      copy_of ? std::ranges::find(spares.rbegin(), spares.rend(), copy_of, &Spare::copy_of)
              : spares.rbegin();
  if (found == spares.rend()) return std::nullopt;
  const Memory memory = std::exchange(*found, spares.back()).memory;
  spares.pop_back();
  return memory;
}

void Space::put(const Memory& memory, std::optional<PageId> copy_of) {
  if (!can_be_spare(memory)) return discard(memory);
  const std::lock_guard lock{mutex_};
  spares_[memory.store].push_back({memory, copy_of});
}

void Space::discard(const Memory& memory) {
  {
    const std::lock_guard lock{mutex_};
    discarded_[memory.store].push_back({memory});
  }
  gpu::if_possible([&] { release_spares(memory.store, UINT64_MAX); });
}

std::uint64_t Space::spare_bytes(Store store) const {
  const std::lock_guard lock{mutex_};
  return spares_[store].size() * page_bytes();
}

void Space::release_spares(Store store, std::uint64_t keep_bytes) {
  while (const std::optional<Memory> memory = take_unwanted(store, keep_bytes)) {
    try {
      release(*memory);
    } catch (const std::exception&) {
      const std::lock_guard lock{mutex_};
      (can_be_spare(*memory) ? spares_ : discarded_)[store].push_back({*memory});
      throw;
    }
  }
}

std::optional<Memory> Space::take_unwanted(Store store, std::uint64_t keep_bytes) {
  const std::lock_guard lock{mutex_};
  const auto take_last = [this](std::vector<Spare>& all) -> std::optional<Memory> {
    if (all.empty() || being_read_.contains(all.back().memory.handle)) return std::nullopt;
    const Memory memory = all.back().memory;
    all.pop_back();
    return memory;
  };
  if (const std::optional<Memory> memory = take_last(discarded_[store])) return memory;
  const bool has_too_many =
      excess(spares_[store].size() * page_bytes(), reserved_[store]) > keep_bytes;
  return has_too_many ? take_last(spares_[store]) : std::nullopt;
}

void Space::release(const Memory& memory) {
  drop_second_address(memory);
  gpu::release_page(memory.handle);
  budget_.subtract(memory.store, memory.bytes);
  if (memory.store == Store::host) budget_.host_ledger.release(memory.bytes);
}

void Space::forget_copies() {
  const std::lock_guard lock{mutex_};
  for (Spare& spare : spares_[Store::host]) spare.copy_of.reset();
}

std::optional<std::uint64_t> Space::second_address(const Memory& memory) {
  std::unique_lock lock{mutex_};
  SecondAddress& second = second_addresses_[memory.handle];
  lock.unlock();
  const std::uint64_t bytes = memory.bytes;
  const int ordinal = device_.ordinal();
  if (second.address == 0) {
    const std::uint64_t alignment = bytes == page_bytes() ? bytes : kSmallestPage;
    second.address = gpu::reserve_addresses(bytes, alignment).value_or(0);
  }
  if (second.address == 0) return std::nullopt;
  second.is_mapped = second.is_mapped || gpu::map_page(second.address, bytes, memory.handle);
  second.is_usable = second.is_usable ||
                     (second.is_mapped && gpu::grant_access(second.address, bytes, {&ordinal, 1}));
  return second.is_usable ? std::optional{second.address} : std::nullopt;
}

void Space::drop_second_address(const Memory& memory) {
  std::unique_lock lock{mutex_};
  const auto found = second_addresses_.find(memory.handle);
  if (found == second_addresses_.end()) return;
  SecondAddress& second = found->second;
  lock.unlock();
  if (second.is_mapped) gpu::unmap_page(second.address, memory.bytes);
  second.is_mapped = second.is_usable = false;
  if (second.address != 0) gpu::free_addresses(second.address, memory.bytes);
  lock.lock();
  second_addresses_.erase(memory.handle);
}

void Space::set_being_read(gpu::PageHandle handle, bool is_read) {
  const std::lock_guard lock{mutex_};
  if (is_read) {
    being_read_.insert(handle);
  } else {
    being_read_.erase(handle);
  }
}

}  // namespace moorage::pages
