// Splitting a page, and moving one that is split. Both happen only in a standstill, so the data is
// copied from its own address, and no copy can be held up by the program's work.
#include <algorithm>

#include "memory/paging/attempts.hpp"
#include "memory/paging/mover.hpp"

namespace moorage::paging {
namespace {

using gpu::Tier;
using pool::Backing;

/// For a call that only throws if it fails. `page` is where the program's data is at stake.
template <typename Call>
void insist_for(PageId page, Call call) {
  const auto succeeds = [&] {
    call();
    return true;
  };
  if (!insist(succeeds)) stop_for_lost_address(page);
}

void unmap_all(std::span<const Backing> memory) {
  for (const Backing& one : memory) {
    insist_for(one.extent.start, [&] { gpu::unmap_page(one.extent.start, one.extent.size()); });
  }
}

/// If it fails, none is mapped.
bool map_all(std::span<const Backing> memory, std::span<const int> users) {
  std::size_t mapped = 0;
  const bool is_usable = attempt([&] {
    pool::ExtentSet runs;
    for (const auto& [extent, handle] : memory) {
      if (!gpu::map_page(extent.start, extent.size(), handle)) return false;
      ++mapped;
      runs.insert(extent);
    }
    return std::ranges::all_of(
        runs.all(), [&](Extent run) { return gpu::grant_access(run.start, run.size(), users); });
  });
  if (!is_usable) unmap_all(memory.first(mapped));
  return is_usable;
}

/// Parts that go back to the driver unless the store takes them.
struct NewParts {
  NewParts(pool::PageMapper& from, Tier of) : mapper{from}, tier{of} {}
  NewParts(const NewParts&) = delete;
  NewParts& operator=(const NewParts&) = delete;
  ~NewParts() {
    for (const Backing& part : all) {
      mapper.count_part(tier);
      gpu::if_possible([&] { mapper.discard(tier, part); });
    }
  }

  bool create(const std::vector<Extent>& runs) {
    for (const Extent& run : runs) {
      for (std::uint64_t at = run.start; at < run.end; at += pool::kSmallestPage) {
        const std::optional<gpu::PageHandle> handle = mapper.create_part(tier);
        if (!handle) return false;
        all.push_back({{at, at + pool::kSmallestPage}, *handle});
      }
    }
    return true;
  }

  pool::PageMapper& mapper;
  Tier tier;
  std::vector<Backing> all;
};

}  // namespace

bool Mover::copy_to_parts(pool::Pool::Pages& pages, PageId page, const std::vector<Extent>& runs,
                          std::vector<Backing> parts, gpu::CopyStream& stream) {
  const std::uint64_t bytes = pages.store.page_bytes();
  CUstream handle = stream.handle();
  gpu::Event copied{gpu::Device::Scope::context()};
  const std::optional<std::uint64_t> second = gpu::reserve_addresses(bytes, bytes);
  if (!second) return false;
  const auto shifted = [&](std::uint64_t address) { return *second + (address - page); };
  for (Backing& part : parts) part.extent = {shifted(part.extent.start), shifted(part.extent.end)};

  bool is_copied = false;
  if (map_all(parts, pages.store.mapper().users().first(1))) {
    is_copied = attempt([&] {
      for (const Extent& run : runs) stream.copy(shifted(run.start), run.start, run.size());
      return true;
    });
    insist_for(page, [&] { copied.record_on(handle); });
    insist_for(page, [&] { copied.wait(); });
    unmap_all(parts);
  }
  gpu::if_possible([&] { gpu::free_addresses(*second, bytes); });
  return is_copied;
}

bool Mover::rebuild(pool::Pool::Pages& pages, PageId page, const std::vector<Extent>& runs,
                    Tier to) {
  pool::PageMapper& mapper = pages.store.mapper();
  const Tier from = pages.store.table().at(page).tier;
  NewParts parts{mapper, to};
  const auto fill = [&] {
    return parts.create(runs) && copy_to_parts(pages, page, runs, parts.all, *streams_[to]);
  };
  if (!attempt(fill)) return false;

  const std::vector<Backing> before =
      pages.store.table().backing_of({page, page + pages.store.page_bytes()});
  unmap_all(before);
  if (!map_all(parts.all, mapper.users())) {
    if (!insist([&] { return map_all(before, mapper.users()); })) stop_for_lost_address(page);
    return false;
  }
  pages.store.replace(page, to, std::exchange(parts.all, {}));
  if (from != to) {
    pool::PagingCounters& counters = pool_.paging_counters();
    (to == Tier::host ? counters.paged_out_bytes : counters.paged_in_bytes) += total_size(runs);
  }
  return true;
}

bool Mover::split(pool::Pool::Pages& pages, PageId page, const std::vector<Extent>& kept) {
  const Tier tier = pages.store.table().at(page).tier;
  if (rebuild(pages, page, kept, tier)) return true;
  const bool has_made_room = attempt([&] {
    pages.store.unmap_idle(tier, pages.store.page_bytes());
    const bool has_spares = pages.store.mapper().spare_bytes(tier) > 0;
    pages.store.mapper().release_spares(tier);
    return has_spares;
  });
  if (has_made_room && rebuild(pages, page, kept, tier)) return true;
  // A GPU with no room for both gets it once the whole page has gone.
  if (tier == Tier::host ||
      pool_.budget().room(Tier::host, pool::kSmallestPage) < total_size(kept) ||
      !rebuild(pages, page, kept, Tier::host)) {
    return false;
  }
  static_cast<void>(rebuild(pages, page, kept, Tier::device));
  return true;
}

}  // namespace moorage::paging
