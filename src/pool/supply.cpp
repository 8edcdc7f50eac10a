#include "pool/supply.hpp"

#include <algorithm>
#include <deque>
#include <mutex>
#include <utility>

#include "pool/fence.hpp"
#include "pool/page_directory.hpp"
#include "pool/set_aside.hpp"

namespace moorage::pool {
namespace {

/// While memory is free, a lane in use keeps up to this much from small requests of others. Threads
/// would otherwise keep taking each other's last page.
constexpr std::uint64_t kLaneReserve = 64_MiB;
constexpr std::uint64_t kSmallRequest = 16_MiB;
/// Streams that take turns would pass the same pages to and fro, at a few microseconds a time. In a
/// pool that is under half full, one that has had to take pages back keeps this much from then on.
constexpr std::uint64_t kBusyLaneReserve = 1_GiB;
/// Blocks of no stream pile up to this much before the device is synchronised to reuse them.
constexpr std::uint64_t kStreamlessBatch = 256_MiB;
/// Pages that vanished streams left unfenced pile up to this share of the capacity, likewise.
constexpr std::uint64_t kAbandonedShare = 16;
/// Ranges of nearly the right size to look at before taking more pages.
constexpr std::size_t kNearFits = 16;

}  // namespace

Supply::Supply(const Device& device, const PoolSettings& settings, LaneTable& lanes, Ledger& ledger,
               Counters& counters)
    : lanes_{lanes},
      ledger_{ledger},
      counters_{counters},
      capacity_{std::min(settings.limit, device.total_bytes())},
      store_{PageStore::open(device, settings, counters)} {}

Supply::~Supply() {
  cuda().cuCtxSynchronize();
  for (Lane& lane : lanes_.all()) {
    if (lane.fence != nullptr) cuda().cuEventDestroy(std::exchange(lane.fence, nullptr));
    for (const Extent& span : lane.heap.spans()) page_directory.clear(span);
  }
}

Supply::Found Supply::find(Lane& lane, std::uint64_t size, CUstream stream) {
  if (Range* range = find_on_device(lane, {&lane, stream, size})) return {&lane, range};
  if (store_->spills()) {
    LaneKey key = lane.key;
    key.spill = true;
    Lane& spill = lanes_.get(key, lane.stream, lane.arena_is_open);
    if (Range* range = place(spill, size, Reach::host)) return {&spill, range};
    for (const Patience patience : {Patience::any_stream, Patience::device}) {
      if (!reclaim(patience, {&spill, stream, size})) continue;
      if (Range* range = place(spill, size, Reach::host)) return {&spill, range};
    }
  }
  const std::lock_guard lock{lane.lock};
  return {&lane, lane.heap.take_searching(size, SIZE_MAX)};
}

Range* Supply::find_on_device(Lane& lane, const Asker& asker) {
  const std::uint64_t size = asker.size;
  lanes_.drain_backlogs();
  waiting_room_.collect(nullptr);
  if (lane.key.stream_id == kAnyStreamId &&
      waiting_room_.bytes_waiting_for_device() >= std::max(size, kStreamlessBatch)) {
    synchronize_device(asker);
  }
  if (Range* range = place(lane, size, Reach::idle)) return range;
  lane.missed_what_it_lent = lane.has_lent;
  reclaim(Patience::spare, asker);
  if (abandoned_bytes(lane) >= std::max({size, kStreamlessBatch, capacity_ / kAbandonedShare})) {
    reclaim(Patience::device, asker);
  }
  if (Range* range = place(lane, size, Reach::device)) return range;

  const std::uint64_t unused =
      excess(counters_.held + counters_.host, ledger_.figures(kAllClients).live);
  if (size > unused + store_->room()) return nullptr;  // Waiting cannot help.
  for (const Patience patience :
       {Patience::finished, Patience::own_stream, Patience::any_stream, Patience::device}) {
    if (!reclaim(patience, asker)) continue;
    if (Range* range = place(lane, size, Reach::device)) return range;
  }
  return nullptr;
}

Range* Supply::place(Lane& lane, std::uint64_t size, Reach reach) {
  // The lane is unlocked while pages are mapped. If another thread on its stream takes the free
  // edge that they were to lengthen, we go round again.
  std::unique_lock lock{lane.lock};
  for (;;) {
    if (Range* range = lane.heap.take_searching(size, kNearFits)) return range;
    const std::vector<Extent> edges = lane.heap.free_edges();
    lock.unlock();
    const auto pages = store_->take(edges, size, reach);
    if (!pages) return nullptr;
    for (const Extent& extent : *pages) page_directory.assign(extent, &lane);
    lock.lock();
    for (const Extent& extent : *pages) {
      lane.heap.add(extent, !store_->is_seam(extent.start), !store_->is_seam(extent.end));
    }
    if (pages->empty()) {
      // An edge fits by itself, behind more near fits than we looked at.
      if (Range* range = lane.heap.take_searching(size, SIZE_MAX)) return range;
    }
  }
}

Range* Supply::claim(Lane& lane, Extent extent) {
  const auto take = [&] {
    const auto lock = lane.lock_settled();
    return lane.heap.take_exactly(extent);
  };
  if (Range* range = take()) return range;
  return waiting_room_.bytes() > 0 && synchronize_device({}) ? take() : nullptr;
}

bool Supply::reclaim(Patience patience, const Asker& asker) {
  if (patience == Patience::device) return reclaim_after_device(asker);
  bool gained = patience == Patience::any_stream && waiting_room_.collect(&counters_.waits);
  for (Lane& lane : lanes_.all()) gained = reclaim_from(lane, patience, asker) || gained;
  return gained;
}

bool Supply::reclaim_after_device(const Asker& asker) {
  // Blocks that leave the waiting room take on their lanes' present epochs, so this comes first.
  bool gained = waiting_room_.bytes() > 0 && synchronize_device(asker);
  std::deque<SetAside> all;
  for (Lane& lane : lanes_.all()) {
    if (!lane.in_open_arena()) all.emplace_back(lane, counters_.page_bytes);
  }
  const auto is_in_use = [](const SetAside& pages) {
    return pages.newest_epoch() > pages.lane().finished_epoch();
  };
  if (std::ranges::any_of(all, is_in_use)) synchronize_device(asker);
  for (SetAside& pages : all) gained = give_back(pages.remove_idle()) || gained;
  return gained;
}

bool Supply::reclaim_from(Lane& lane, Patience patience, const Asker& asker) {
  if (patience == Patience::spare && &lane == asker.lane) return false;
  const RangeHeap::FreePages pages = free_pages(lane);
  if (pages.bytes == 0) return false;
  if (patience == Patience::spare && pages.bytes <= reserve_of(lane, asker)) return false;

  // A graph may be launched on any stream, so an arena's own stream proves nothing. But the driver
  // closes a capture's arena only once its launches are over.
  const bool has_fences = lane.key.arena == 0 || (lane.key.arena & kCaptureArena) != 0;
  if (has_fences && lane.key.stream_id != kAnyStreamId) {
    const bool own = asker.lane != nullptr && lane.key.arena == 0 &&
                     asker.lane->key.stream_id == lane.key.stream_id;
    std::optional<CUstream> stream;
    if (own || lane.holders != 0) stream = own ? asker.stream : lane.stream;
    if (patience >= (own ? Patience::own_stream : Patience::any_stream)) {
      SetAside waited_for{lane, counters_.page_bytes};
      catch_up(lane, waited_for.newest_epoch(), stream, &counters_.waits);
      return give_back(waited_for.remove_idle());
    }
    catch_up(lane, pages.newest_epoch, stream, nullptr);
  }

  std::unique_lock lock{lane.lock};
  const auto idle = lane.heap.remove_pages(counters_.page_bytes, lane.finished_epoch());
  lock.unlock();
  lane.has_lent = lane.has_lent || (patience == Patience::spare && !idle.empty());
  return give_back(idle);
}

bool Supply::give_back(const std::vector<Extent>& pages) {
  for (const Extent& extent : pages) {
    page_directory.clear(extent);
    store_->give_back(extent);
  }
  return !pages.empty();
}

/// Free pages that no event covers, in empty lanes of streams that may be gone.
std::uint64_t Supply::abandoned_bytes(const Lane& asker) const {
  std::uint64_t bytes = 0;
  for (Lane& lane : lanes_.all()) {
    if (lane.holders != 0 || &lane == &asker || lane.in_open_arena()) continue;
    const std::lock_guard lock{lane.lock};
    if (lane.index.size() > 0 || lane.heap.free_bytes() == 0) continue;
    const RangeHeap::FreePages pages = lane.heap.free_pages(counters_.page_bytes);
    if (pages.newest_epoch > std::max(lane.finished_epoch(), lane.fence_epoch))
      bytes += pages.bytes;
  }
  return bytes;
}

/// The idle bytes that `lane` may keep although the pool then has to grow.
std::uint64_t Supply::reserve_of(Lane& lane, const Asker& asker) const {
  const std::lock_guard lock{lane.lock};
  const bool has_blocks = lane.index.size() > 0;
  const bool roomy = counters_.held + asker.size <= capacity_ / 2;
  if (roomy && lane.missed_what_it_lent && (has_blocks || lane.holders != 0))
    return kBusyLaneReserve;
  return has_blocks && asker.size <= kSmallRequest ? kLaneReserve : 0;
}

bool Supply::synchronize_device(const Asker& asker) {
  // Synchronising would ruin a capture. Those on streams that we cannot name go unseen.
  const bool has_stream = asker.lane != nullptr && asker.lane->key.stream_id != kAnyStreamId;
  if (has_stream && may_be_capturing(asker.stream)) return false;
  for (const Lane& lane : lanes_.all()) {
    if (lane.holders != 0 && may_be_capturing(lane.stream)) return false;
  }

  std::vector<std::pair<Lane*, std::uint64_t>> closed;
  for (Lane& lane : lanes_.all()) {
    const std::lock_guard lock{lane.lock};
    if (!lane.in_open_arena()) closed.emplace_back(&lane, lane.epoch++);
  }
  ++counters_.waits;
  waiting_room_.synchronize();
  for (const auto& [lane, epoch] : closed) {
    const std::lock_guard lock{lane->lock};
    lane->idle_epoch = std::max(lane->idle_epoch, epoch);
  }
  return true;
}

RangeHeap::FreePages Supply::free_pages(Lane& lane) const {
  if (lane.in_open_arena()) return {};
  const auto lock = lane.lock_settled();
  return lane.heap.free_pages(counters_.page_bytes);
}

bool Supply::stock(std::uint64_t bytes) {
  bytes = round_down(bytes, counters_.page_bytes);
  if (bytes == 0) return true;
  const auto pages = store_->take({}, bytes, Reach::device);
  if (!pages) return false;
  for (const Extent& extent : *pages) store_->give_back(extent);
  return true;
}

void Supply::shrink(std::uint64_t keep_bytes, std::uint64_t least_bytes) {
  waiting_room_.collect(nullptr);
  for (const Patience patience : {Patience::finished, Patience::any_stream, Patience::device}) {
    reclaim(patience, {});
    store_->release(keep_bytes, least_bytes);
    if (counters_.held <= keep_bytes && counters_.host == 0) return;
  }
}

std::uint64_t Supply::available() {
  if (!store_->remaps()) reclaim(Patience::finished, {});
  std::uint64_t freed = waiting_room_.page_bytes(counters_.page_bytes);
  for (Lane& lane : lanes_.all()) freed += lane.key.spill ? 0 : free_pages(lane).bytes;
  return store_->available(freed);
}

}  // namespace moorage::pool
