// What a pool does for those who reach its memory behind its back: other processes and devices.
#include <algorithm>
#include <utility>

#include "memory/pool/accounts/misuse.hpp"
#include "memory/pool/pool.hpp"

namespace moorage::pool {
namespace {

PinId new_pin_id() {
  static constinit std::atomic<PinId> last{0};
  return ++last;
}

Region region_of_block(Pool& pool, const RangeView& block) {
  return {&pool, {block.extent.start, block.extent.start + block.requested}, block};
}

}  // namespace

Region Pool::region_at(std::uint64_t address) {
  Lane* lane = lane_directory.find(address);
  const auto block = lane != nullptr ? lane->describe(address) : std::nullopt;
  if (!block) throw Misuse{NotALiveBlock{address}};
  return region_of_block(lane->pool(), *block);
}

std::optional<Region> Pool::region_around(std::uint64_t address) {
  Lane* lane = lane_directory.find(address);
  if (lane == nullptr) return std::nullopt;
  Pool& pool = lane->pool();
  const std::optional<RangeView> block = lane->describe_around(address);
  if (!block || block->arena != 0) {
    if (const auto run = pool.run_around(address)) return Region{&pool, *run};
  }
  if (!block || address - block->extent.start >= block->requested) return std::nullopt;
  return region_of_block(pool, *block);
}

/// An arena's pages grow in both directions. A program may ask for an address's base, and export
/// that base after more captures, so a start that was once reported stays the start of what
/// follows.
std::optional<Extent> Pool::run_around(std::uint64_t address) {
  const std::lock_guard lock{mutex_};
  Lane* lane = lane_directory.find(address);
  if (lane == nullptr || &lane->pool() != this) return std::nullopt;
  const std::shared_ptr<Arena> arena = arenas_.find(lane->key().arena());
  if (!arena) return std::nullopt;
  for (const Extent& span : lane->spans()) {
    if (address < span.start || address >= span.end) continue;
    Pins::OfArena& pins = pins_.arenas[lane->key().arena()];
    pins.arena = arena;
    pins.starts.insert(span.start);
    return Extent{*std::prev(pins.starts.upper_bound(address)), span.end};
  }
  return std::nullopt;
}

PinId Pool::pin(const Region& region) {
  PinId id = 0;
  observer_->pin_at_home(*this, table().pages_around(region.extent),
                         [&] { id = pin_where_it_is(region); });
  return id;
}

PinId Pool::pin_where_it_is(const Region& region) {
  const auto [start, end] = region.extent;
  const std::lock_guard lock{mutex_};
  Lane* lane = lane_directory.find(start);
  if (lane == nullptr) throw Misuse{NotALiveBlock{start}};
  if (region.block) return pin_block(*lane, region.block->extent);

  const std::shared_ptr<Arena> arena = arenas_.find(lane->key().arena());
  if (!arena) throw Misuse{NotInALiveBlock{start}};
  PinId& id = pins_.arenas.at(lane->key().arena()).runs[{start, end}];
  if (id == 0) {
    id = new_pin_id();
    arena->set_pinned(true);
    running_->heap.table().pin(region.extent);
  }
  return id;
}

/// Needs the mutex.
PinId Pool::pin_block(Lane& lane, Extent block) {
  if (lane.pin(block.start)) {
    running_->heap.table().pin(block);
    pins_.blocks[block.start] = new_pin_id();
  }
  const auto pinned = pins_.blocks.find(block.start);
  return pinned != pins_.blocks.end() ? pinned->second : 0;
}

bool Pool::unpin_block(Extent block, Range* retired) {
  const std::lock_guard lock{mutex_};
  const PinId id = pins_.blocks.extract(block.start).mapped();
  if (observer_->unpinned(id)) {
    end_pin(id, block);
    return true;
  }
  pins_.lingering[id] = {block, retired};
  pins_.lingering_bytes += block.size();
  return false;
}

/// Needs the mutex.
void Pool::end_pin(PinId pin, Extent extent) {
  while (const auto seal = pins_.seals.extract(pin)) seal.mapped().put_back();
  running_->heap.table().unpin(extent);
}

/// Needs the mutex. It calls no driver.
void Pool::unpin_closed_exports() {
  if (pins_.lingering.empty()) return;
  for (const PinId id : observer_->take_closed_pins(*this)) {
    const auto entry = pins_.lingering.extract(id);
    if (!entry) continue;  // It was lost in a reset.
    const Pins::Lingering& closed = entry.mapped();
    end_pin(id, closed.extent);
    if (closed.retired == nullptr) {
      closed.arena->set_pinned(std::ranges::any_of(
          pins_.lingering, [&](const auto& other) { return other.second.arena == closed.arena; }));
      continue;
    }
    // The streams that used it here may be gone by now.
    running_->reclaimer.waiting_room().admit(*lane_directory.find(closed.extent.start),
                                             closed.retired, closed.extent, {.whole_device = true});
    pins_.lingering_bytes -= closed.extent.size();
  }
}

/// Needs the mutex. The chunks have gone with their context, so there is nothing left to keep for
/// importers, and the driver may give their addresses out again. Only blocks linger in chunks.
void Pool::unpin_lost_exports() {
  for (const auto& [id, lost] : std::exchange(pins_.lingering, {})) {
    end_pin(id, lost.extent);
    lane_directory.find(lost.extent.start)->release(lost.retired, 0);
  }
  pins_.lingering_bytes = 0;
}

/// Needs the mutex. A block that outlives its arena may have been reached through a run, and so
/// stays pinned.
void Pool::unpin_closed_arenas() {
  std::erase_if(pins_.arenas, [this](const auto& entry) {
    const Pins::OfArena& pins = entry.second;
    if (pins.arena->is_open()) return false;
    const auto still = space().marks().try_hold_still(pages::kEverywhere);
    if (!still) return false;
    bool lingers = false;
    for (const auto& [bounds, id] : pins.runs) {
      const Extent run{bounds.first, bounds.second};
      Lane& lane = *lane_directory.find(run.start);
      std::vector<RangeView> ranges;
      lane.append_ranges(ranges);
      for (const RangeView& range : ranges) {
        const bool overlaps = range.extent.start < run.end && run.start < range.extent.end;
        if (overlaps && range.state == Range::State::live) pin_block(lane, range.extent);
      }
      if (observer_->unpinned(id)) {
        end_pin(id, run);
      } else {
        pins_.lingering[id] = {.extent = run, .arena = pins.arena};
        lingers = true;
      }
    }
    pins.arena->set_pinned(lingers);
    return true;
  });
}

bool Pool::is_on_device(const Region& region) {
  return table().on_host(table().pages_around(region.extent)).empty();
}

}  // namespace moorage::pool
