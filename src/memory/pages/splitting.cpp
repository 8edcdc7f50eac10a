// No work is queued while a page is split. So its data is copied from its own address, and no copy
// can be held up by the program's work.
#include "memory/pages/splitting.hpp"

#include "memory/pages/attempts.hpp"

namespace moorage::pages {
namespace {

/// Parts that are not in the budget yet. They go back to the driver unless they are kept.
struct NewParts {
  explicit NewParts(Space& of) : space{of} {}
  NewParts(const NewParts&) = delete;
  NewParts& operator=(const NewParts&) = delete;
  ~NewParts() {
    for (const Backing& part : all) {
      gpu::if_possible([&] {
        space.count(part.memory());
        if (!are_kept) space.discard(part.memory());
      });
    }
  }

  bool create(const std::vector<Extent>& runs, Store store, Area* area) {
    for (const Extent& run : runs) {
      for (std::uint64_t at = run.start; at < run.end; at += kSmallestPage) {
        const std::optional<Memory> memory = space.make_part(store);
        if (!memory) return false;
        all.push_back({{at, at + kSmallestPage}, memory->handle, store, area});
      }
    }
    return true;
  }

  Space& space;
  std::vector<Backing> all;
  bool are_kept = false;
};

bool copy_to_parts(Extent page, const std::vector<Extent>& runs, std::vector<Backing> parts,
                   gpu::CopyStream& stream) {
  CUstream handle = stream.handle();
  gpu::Event copied{gpu::Device::Scope::context()};
  const std::optional<std::uint64_t> second = gpu::reserve_addresses(page.size(), page.size());
  if (!second) return false;
  const auto shifted = [&](std::uint64_t address) { return *second + (address - page.start); };
  for (Backing& part : parts) part.extent = {shifted(part.extent.start), shifted(part.extent.end)};

  bool is_copied = false;
  if (map_all(parts, parts.front().area->users().first(1))) {
    is_copied = attempt([&] {
      for (const Extent& run : runs) stream.copy(shifted(run.start), run.start, run.size());
    });
    insist(page.start, [&] { copied.record_on(handle); });
    insist(page.start, [&] { copied.wait(); });
    unmap_all(parts);
  }
  gpu::if_possible([&] { gpu::free_addresses(*second, page.size()); });
  return is_copied;
}

}  // namespace

bool rebuild(Space& space, PageId page, const std::vector<Extent>& runs, Store to,
             gpu::CopyStream& stream) {
  const Extent extent = extent_of(page, space.page_bytes());
  const std::vector<Backing> before = space.table().backing_of(extent);
  Area* const area = before.front().area;
  NewParts parts{space};
  const auto fill = [&] {
    return parts.create(runs, to, area) && copy_to_parts(extent, runs, parts.all, stream);
  };
  if (!attempt(fill)) return false;

  unmap_all(before);
  if (!map_all(parts.all, area->users())) {
    insist(extent.start, [&] { return map_all(before, area->users()); });
    return false;
  }
  space.table().replace(extent, parts.all);
  parts.are_kept = true;
  for (const Backing& old : before) space.discard(old.memory());
  return true;
}

}  // namespace moorage::pages
