// Where a pool's pages are too large, it splits them: for an export, and to free what they strand.
#include <algorithm>

#include "memory/pool/pool.hpp"

namespace moorage::pool {
namespace {

/// For a long kernel or another thread's capture. Either may be waiting for the caller.
constexpr std::chrono::seconds kPatienceToSplit{3};
/// Each standstill frees this much more than is lacking, so that the next request needs none. A
/// nearly full driver also gives less than it shows as free.
constexpr std::uint64_t kShedAhead = 256_MiB;
/// Split pages are slower to move, so a pool that may overflow does that unless one part in this
/// many of its capacity is stranded.
constexpr std::uint64_t kStrandedShare = 16;

/// Blocks up to this size lie in pages of their own class, which are quick to split evenly. For a
/// larger one that would mean all its pages, and so in turn all those of its neighbours.
constexpr std::uint64_t kLargestCutEvenly = 1_MiB;

Extent parts_around(Extent block) {
  return {round_down(block.start, kSmallestPage), round_up(block.end, kSmallestPage)};
}

/// The whole pages that keep a block from being cut out as asked.
std::vector<Backing> pages_in_the_way(const PageTable& table, Extent block, Cut cut) {
  std::vector<Backing> pages = table.backing_of(block);
  const Extent own = parts_around(block);
  const bool has_parts = std::erase_if(pages, [](const Backing& one) {
                           return one.extent.size() == kSmallestPage;
                         }) > 0;
  const bool may_stay_whole = !has_parts && block.size() > kLargestCutEvenly;
  std::erase_if(pages, [&](const Backing& one) {
    return cut == Cut::evenly ? may_stay_whole
                              : own.start <= one.extent.start && one.extent.end <= own.end;
  });
  return pages;
}

}  // namespace

void Pool::cut_out(const Region& region, Cut cut, std::chrono::seconds patience) {
  const auto splittable = [&] {
    std::vector<Backing> pages = pages_in_the_way(table(), region.extent, cut);
    std::erase_if(pages, [&](const Backing& one) { return one.pins > 0; });
    return pages;
  };
  if (!maps_pages() || splittable().empty()) return;
  observer_->split_pages(*this, patience, [&](const Splitter& split) {
    for (const Backing& page : splittable()) split(page.extent.start, {page.extent});
  });
}

Pool::Shared Pool::share(const Region& region, Cut cut) {
  cut_out(region, cut, kPatienceToSplit);
  const PinId id = pin(region);
  const std::lock_guard lock{mutex_};
  BlockPages pages = running_->heap.pages_of(region.extent);
  if (cut == Cut::closely && region.block && !pages.handles.empty()) {
    seal(id, region.extent, pages.extent);
  }
  return {id, std::move(pages)};
}

/// Needs the mutex. A page could not be split, so importers will reach all of `pages`. This keeps
/// later blocks out of them. A graph's blocks must be able to lie where they did before.
void Pool::seal(PinId pin, Extent block, Extent pages) {
  Lane& lane = *lane_directory.find(block.start);
  if (pages == parts_around(block) || lane.arena() != nullptr) return;
  ExtentSet bounds;
  bounds.insert(pages);
  for (const SetAside& parts : set_aside(lane, bounds)) pins_.seals.emplace(pin, parts);
}

/// Needs the mutex.
std::uint64_t Pool::stranded_bytes() {
  const bool can_split = running_->heap.remaps() && observer_->can_split_pages(*this);
  return can_split ? pool::stranded_bytes(lanes_, table()) : 0;
}

void Pool::free_stranded(std::uint64_t bytes, std::chrono::seconds patience) {
  if (const std::lock_guard lock{mutex_}; stranded_bytes() == 0) return;
  observer_->split_pages(*this, patience, [&](const Splitter& split) {
    PoolLock lock{mutex_};
    const std::uint64_t keep = excess(budget_.taken(Store::device), bytes);
    running_->reclaimer.evict(Reach::device);
    shed_stranded(lanes_, table(), excess(budget_.taken(Store::device), keep),
                  [&](std::uint64_t page, const std::vector<Extent>& kept) {
                    const Unlocked unlocked{lock};
                    return split(page, kept);
                  });
  });
}

void Pool::give_back_stranded(std::uint64_t bytes) {
  if (!has_started()) return;
  PoolLock lock{mutex_};
  bytes = std::min(bytes, excess(budget_.taken(Store::device), settings_.size));
  // Any program strands a little, which is not worth holding its work for.
  if (bytes == 0 || stranded_bytes() < std::min(bytes, kShedAhead)) return;
  lock.unlock();
  free_stranded(bytes);
}

std::chrono::seconds Pool::patience_for(std::uint64_t stranded) {
  // Any program strands a little, which is not worth a long wait.
  return stranded >= kShedAhead ? Vigil::kOwed : kPatienceToSplit;
}

bool Pool::unstrand_for(std::uint64_t bytes, Need need, Session& session) {
  const std::uint64_t stranded = stranded_bytes();
  const std::uint64_t least =
      need == Need::to_stay_on_gpu ? budget_.capacity() / kStrandedShare : 0;
  if (stranded <= least) return false;
  PageHeap& heap = session.running.heap;
  const std::uint64_t page_bytes = heap.page_bytes();
  const std::uint64_t usable = heap.available(session.running.reclaimer.reclaimable(false)) +
                               budget_.room(Store::device, kSmallestPage) % page_bytes;
  const std::uint64_t lacking = excess(round_up(bytes, page_bytes), usable);
  if (lacking > stranded || (lacking == 0 && need == Need::to_stay_on_gpu)) return false;
  {
    const Unlocked unlocked{session.lock};
    const bool is_vital = need == Need::not_to_fail && lacking > 0;
    free_stranded(lacking + kShedAhead, is_vital ? patience_for(stranded) : kPatienceToSplit);
  }
  return stranded_bytes() < stranded;
}

/// Needs the mutex.
bool Pool::lift_seals() {
  for (const auto& [pin, parts] : pins_.seals) parts.put_back();
  return !std::exchange(pins_.seals, {}).empty();
}

}  // namespace moorage::pool
