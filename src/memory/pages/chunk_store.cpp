#include "memory/pages/chunk_store.hpp"

#include <algorithm>
#include <utility>

#include "memory/fit/window.hpp"

namespace moorage::pool {
namespace {

/// Lesser blocks share chunks of this size, so that each does not cost a driver call.
constexpr std::uint64_t kCommonChunk = 16_MiB;

}  // namespace

ChunkStore::ChunkStore(std::unique_ptr<ChunkSource> source, Budget& budget)
    : PageStore{budget, kSmallestPage}, source_{std::move(source)} {}

ChunkStore::~ChunkStore() {
  for (const auto& entry : chunks_) gpu::if_possible([&] { source_->free(entry.second); });
}

std::optional<std::vector<Extent>> ChunkStore::take(const std::vector<Extent>& edges,
                                                    std::uint64_t size, Reach reach) {
  auto taken = take_idle(edges, size, reach, true);
  if (taken || reach == Reach::idle) return taken;
  if (!add_chunk(size, reach)) {
    release(0, 0);
    if (!add_chunk(size, reach)) return take_idle(edges, size, reach, false);
  }
  return take_idle(edges, size, reach, true);
}

std::optional<std::vector<Extent>> ChunkStore::take_idle(const std::vector<Extent>& edges,
                                                         std::uint64_t size, Reach reach,
                                                         bool is_choosy) {
  std::vector<Piece> pieces;
  const auto offer = [&](const std::vector<Extent>& extents) {
    for (const Extent& extent : extents) {
      pieces.push_back({.extent = extent, .joins = !is_seam(extent.start)});
    }
  };
  offer(edges);
  for (const auto& [start, chunk] : chunks_) {
    if (is_choosy && !suits(chunk, size)) continue;
    offer(idle_[Tier::device].within(chunk.extent));
    if (reach == Reach::host) offer(idle_[Tier::host].within(chunk.extent));
  }
  const std::optional<Window> window = find_window(std::move(pieces), size, kSmallestPage);
  if (!window) return std::nullopt;
  return remove_idle(table_.pages_around(window->extent));
}

/// Whether a block would keep no more of the chunk from the driver than it is worth.
bool ChunkStore::suits(const Entry& chunk, std::uint64_t size) const {
  if (chunk.is_common) return true;
  return size > largest_small() && (size >= chunk.extent.size() / 2 || !is_idle(chunk));
}

std::vector<Extent> ChunkStore::take_leftovers() {
  std::vector<Extent> taken;
  for (const auto& [start, chunk] : chunks_) {
    if (chunk.is_common || is_idle(chunk)) continue;
    for (const Extent& run : idle_[Tier::device].remove(chunk.extent)) taken.push_back(run);
  }
  return taken;
}

bool ChunkStore::stock(std::uint64_t bytes) {
  if (!PageStore::stock(bytes)) return false;
  for (auto& [start, chunk] : chunks_) chunk.is_common = true;
  return true;
}

bool ChunkStore::survive_reset() {
  for (auto& [start, chunk] : chunks_) chunk.is_gone = true;
  return false;
}

bool ChunkStore::add_chunk(std::uint64_t size, Reach reach) {
  const std::uint64_t room =
      source_->device_room() + (reach == Reach::host ? budget_.room(Tier::host, kSmallestPage) : 0);
  const std::uint64_t needed = round_up(size, kSmallestPage);
  if (needed > room) return false;
  const std::uint64_t wanted = std::min(std::max(needed, kCommonChunk), room);
  std::optional<Chunk> chunk = source_->allocate(wanted);
  if (!chunk && wanted > needed) chunk = source_->allocate(needed);
  if (!chunk) return false;

  const Entry entry{*chunk, needed <= kCommonChunk};
  const Extent extent = entry.extent;
  chunks_.emplace(extent.start, entry);
  for (std::uint64_t page = extent.start; page < extent.end; page += kSmallestPage) {
    table_.insert(page, {.tier = page < entry.on_device().end ? Tier::device : Tier::host});
  }
  give_back(extent);
  budget_.add(Tier::device, entry.device_bytes);
  budget_.add(Tier::host, extent.size() - entry.device_bytes);
  ++counters_.takes;
  return true;
}

bool ChunkStore::is_idle(const Entry& chunk) const {
  return total_size(idle_[Tier::device].within(chunk.extent)) +
             total_size(idle_[Tier::host].within(chunk.extent)) ==
         chunk.extent.size();
}

void ChunkStore::release(std::uint64_t keep_bytes, std::uint64_t least_bytes) {
  std::vector<Chunk> idle;
  for (const auto& [start, chunk] : chunks_) {
    if (is_idle(chunk) && table_.registered(chunk.extent).empty()) {
      idle.push_back(static_cast<const Chunk&>(chunk));
    }
  }
  const auto taken = [&] { return budget_.taken(Tier::device); };
  // Largest first, and one that would take the pool below the mark only if the rest fall short.
  std::ranges::stable_sort(idle, std::greater{}, &Chunk::device_bytes);
  std::vector<Chunk> too_large;
  for (const Chunk& chunk : idle) {
    if (chunk.device_bytes <= excess(taken(), keep_bytes)) {
      remove(chunk);
    } else {
      too_large.push_back(chunk);
    }
  }
  if (taken() <= keep_bytes || too_large.empty()) return;
  if (taken() - too_large.back().device_bytes >= least_bytes) remove(too_large.back());
}

void ChunkStore::remove(const Chunk& chunk) {
  const Extent extent = chunk.extent;
  table_.require_unpinned(extent);
  source_->free(chunk);
  static_cast<void>(remove_idle(extent));
  for (std::uint64_t page = extent.start; page < extent.end; page += kSmallestPage) {
    table_.erase(page);
  }
  budget_.subtract(Tier::device, chunk.device_bytes);
  budget_.subtract(Tier::host, extent.size() - chunk.device_bytes);
  ++counters_.returns;
  chunks_.erase(extent.start);
}

std::uint64_t ChunkStore::available(const std::vector<Extent>& freed) const {
  ExtentSet unused = idle_[Tier::device];
  for (const Extent& pages : idle_[Tier::host].all()) unused.insert(pages);
  for (const Extent& pages : freed) unused.insert(pages);
  std::uint64_t largest = 0;
  std::uint64_t returnable = 0;
  for (const auto& [start, chunk] : chunks_) {
    if (unused.contains(chunk.extent)) returnable += chunk.device_bytes;
    for (const Extent& run : unused.within(chunk.on_device())) {
      largest = std::max(largest, run.size());
    }
  }
  return std::max(largest, room() + returnable);
}

BlockPages ChunkStore::pages_of(Extent block) const {
  if (!source_->is_plain()) {
    throw Error{"managed and system memory cannot be shared with another process; send a copy"};
  }
  const Chunk& chunk = std::prev(chunks_.upper_bound(block.start))->second;
  return {{chunk.base, chunk.extent.end}};
}

}  // namespace moorage::pool
