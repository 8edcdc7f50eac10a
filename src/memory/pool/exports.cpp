#include "memory/pool/exports.hpp"

#include <algorithm>
#include <utility>

#include "memory/pool/accounts/misuse.hpp"
#include "memory/pool/order/lane_directory.hpp"

namespace moorage::pool {
namespace {

/// Blocks up to this size lie in pages of their own class, which are quick to split evenly. For a
/// larger one that would mean all its pages, and so in turn all those of its neighbours.
constexpr std::uint64_t kLargestCutEvenly = 1_MiB;

PinId new_pin_id() {
  static constinit std::atomic<PinId> last{0};
  return ++last;
}

Region region_of_block(Pool& pool, const RangeView& block) {
  return {&pool, {block.extent.start, block.extent.start + block.requested}, block};
}

Extent parts_around(Extent block) {
  return {round_down(block.start, kSmallestPage), round_up(block.end, kSmallestPage)};
}

/// The whole pages that keep a block from being cut out as asked, and that can be split.
std::vector<Backing> pages_in_the_way(const PageTable& table, Extent block, Cut cut) {
  std::vector<Backing> pages = table.backing_of(block);
  const Extent own = parts_around(block);
  const bool has_parts = std::erase_if(pages, [](const Backing& one) {
                           return one.extent.size() == kSmallestPage;
                         }) > 0;
  const bool may_stay_whole = !has_parts && block.size() > kLargestCutEvenly;
  std::erase_if(pages, [&](const Backing& one) {
    const bool is_own = own.start <= one.extent.start && one.extent.end <= own.end;
    return one.pins > 0 || (cut == Cut::evenly ? may_stay_whole : is_own);
  });
  return pages;
}

}  // namespace

Region region_at(std::uint64_t address) {
  Lane* lane = lane_directory.find(address);
  const auto block = lane != nullptr ? lane->describe(address) : std::nullopt;
  if (!block) throw Misuse{NotALiveBlock{address}};
  return region_of_block(lane->pool(), *block);
}

std::optional<Region> Exports::region_around(Lane& lane, std::uint64_t address) {
  const std::optional<RangeView> block = lane.describe_around(address);
  if (!block || block->arena != 0) {
    if (const auto run = run_around(address)) return Region{&pool_, *run};
  }
  if (!block || address - block->extent.start >= block->requested) return std::nullopt;
  return region_of_block(pool_, *block);
}

/// An arena's pages grow in both directions. A program may ask for an address's base, and export
/// that base after more captures, so a start that was once reported stays the start of what
/// follows.
std::optional<Extent> Exports::run_around(std::uint64_t address) {
  const std::lock_guard lock{mutex_};
  Lane* lane = lane_directory.find(address);
  if (lane == nullptr || &lane->pool() != &pool_) return std::nullopt;
  const std::shared_ptr<Arena> arena = open_arenas_.find(lane->key().arena());
  if (!arena) return std::nullopt;
  for (const Extent& span : lane->spans()) {
    if (address < span.start || address >= span.end) continue;
    OfArena& pins = arenas_[lane->key().arena()];
    pins.arena = arena;
    pins.starts.insert(span.start);
    return Extent{*std::prev(pins.starts.upper_bound(address)), span.end};
  }
  return std::nullopt;
}

PinId Exports::pin(const Region& region) {
  PinId id = 0;
  provider_.pin_at_home(pool_, table_.pages_around(region.extent),
                        [&] { id = pin_where_it_is(region); });
  return id;
}

PinId Exports::pin_where_it_is(const Region& region) {
  const auto [start, end] = region.extent;
  const std::lock_guard lock{mutex_};
  Lane* lane = lane_directory.find(start);
  if (lane == nullptr) throw Misuse{NotALiveBlock{start}};
  if (region.block) return pin_block(*lane, region.block->extent);

  const std::shared_ptr<Arena> arena = open_arenas_.find(lane->key().arena());
  if (!arena) throw Misuse{NotInALiveBlock{start}};
  PinId& id = arenas_.at(lane->key().arena()).runs[{start, end}];
  if (id == 0) {
    id = new_pin_id();
    arena->set_pinned(true);
    heap_.space().pin(region.extent);
  }
  return id;
}

PinId Exports::pin_block(Lane& lane, Extent block) {
  if (lane.pin(block.start)) {
    heap_.space().pin(block);
    blocks_[block.start] = new_pin_id();
  }
  const auto pinned = blocks_.find(block.start);
  return pinned != blocks_.end() ? pinned->second : 0;
}

void Exports::cut_out(const Region& region, Cut cut, std::chrono::seconds patience) {
  if (pages_in_the_way(table_, region.extent, cut).empty()) return;
  provider_.split_pages(pool_, patience, [&](const Splitter& split) {
    for (const Backing& page : pages_in_the_way(table_, region.extent, cut)) {
      split(pages::PageId{page.extent.start}, {page.extent});
    }
  });
}

Exports::Shared Exports::share(const Region& region, Cut cut) {
  cut_out(region, cut, kPatienceToSplit);
  const PinId id = pin(region);
  const std::lock_guard lock{mutex_};
  BlockPages pages = heap_.pages_of(region.extent);
  // If a page could not be split, importers reach all of it, and later blocks are kept out. But a
  // graph's blocks must be able to lie where they did before.
  if (cut == Cut::closely && region.block && region.block->arena == 0 && !pages.handles.empty() &&
      pages.extent != parts_around(region.extent)) {
    ExtentSet bounds;
    bounds.insert(pages.extent);
    for (const SetAside& parts : set_aside(*lane_directory.find(region.extent.start), bounds)) {
      seals_.emplace(id, parts);
    }
  }
  return {id, std::move(pages)};
}

bool Exports::lift_seals() {
  for (const auto& [pin, parts] : seals_) parts.put_back();
  return !std::exchange(seals_, {}).empty();
}

bool Exports::unpin(Extent block, Range* retired) {
  PoolLock lock{mutex_};
  const PinId id = blocks_.extract(block.start).mapped();
  lock.unlock();
  const bool is_closed = !provider_.withdraw_exports({id}).empty();
  lock.lock();
  if (is_closed) {
    end_pin(id, block);
  } else {
    lingering_[id] = {block, retired};
    lingering_bytes_ += block.size();
  }
  return is_closed;
}

void Exports::end_pin(PinId pin, Extent extent) {
  while (const auto seal = seals_.extract(pin)) seal.mapped().put_back();
  table_.unpin(extent);
}

void Exports::collect() {
  const auto is_closed = [](const auto& entry) { return !entry.second.arena->is_open(); };
  PoolLock lock{mutex_};
  if (std::ranges::any_of(arenas_, is_closed)) {
    lock.hold_pages_still(heap_.space().marks());
    std::erase_if(arenas_, [&](const auto& entry) {
      if (!is_closed(entry)) return false;
      let_runs_linger(entry.second);
      return true;
    });
  }
  if (lingering_.empty()) return;
  lock.unlock();
  collect_lingering(true);
}

/// A block that outlives its arena may have been reached through a run, and so stays pinned.
void Exports::let_runs_linger(const OfArena& closed) {
  for (const auto& [bounds, id] : closed.runs) {
    const Extent run{bounds.first, bounds.second};
    Lane& lane = *lane_directory.find(run.start);
    std::vector<RangeView> ranges;
    lane.append_ranges(ranges);
    for (const RangeView& range : ranges) {
      if (range.extent.overlaps(run) && range.state == Range::State::live) {
        pin_block(lane, range.extent);
      }
    }
    lingering_[id] = {.extent = run, .arena = closed.arena};
  }
}

void Exports::collect_lingering(bool may_wait) {
  const auto take_mutex = [&] {
    return may_wait ? std::unique_lock{mutex_} : std::unique_lock{mutex_, std::try_to_lock};
  };
  std::vector<PinId> pins;
  if (const auto lock = take_mutex()) {
    for (const auto& entry : lingering_) pins.push_back(entry.first);
  }
  if (pins.empty()) return;
  pins = provider_.withdraw_exports(std::move(pins));
  const auto lock = take_mutex();
  if (!lock) return;
  for (const PinId id : pins) {
    const auto entry = lingering_.extract(id);
    if (!entry) continue;  // Another thread has asked too.
    const Lingering& closed = entry.mapped();
    end_pin(id, closed.extent);
    if (closed.retired == nullptr) {
      closed.arena->set_pinned(std::ranges::any_of(
          lingering_, [&](const auto& other) { return other.second.arena == closed.arena; }));
      continue;
    }
    // The streams that used the block here may be gone by now.
    reclaimer_.waiting_room().admit(*lane_directory.find(closed.extent.start), closed.retired,
                                    closed.extent, {.whole_device = true});
    lingering_bytes_ -= closed.extent.size();
  }
}

/// The driver may give the chunks' addresses out again. Only blocks linger in chunks.
void Exports::forget_lingering() {
  for (const auto& [id, lost] : std::exchange(lingering_, {})) {
    end_pin(id, lost.extent);
    lane_directory.find(lost.extent.start)->release(lost.retired, Epoch::none);
  }
  lingering_bytes_ = 0;
}

}  // namespace moorage::pool
