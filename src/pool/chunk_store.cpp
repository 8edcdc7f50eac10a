#include "pool/chunk_store.hpp"

#include <algorithm>
#include <utility>

#include "base/bytes.hpp"
#include "pool/page_directory.hpp"
#include "pool/window.hpp"

namespace moorage::pool {
namespace {

/// Small blocks share chunks of this size, so that each does not cost a driver call.
constexpr std::uint64_t kSharedChunk = 16_MiB;

}  // namespace

ChunkStore::ChunkStore(std::unique_ptr<ChunkSource> source, StoreCounters& counters)
    : source_{std::move(source)}, counters_{counters} {
  counters_.page_bytes = kSmallestPage;
}

ChunkStore::~ChunkStore() {
  for (const auto& [start, chunk] : chunks_) {
    try {
      source_->free(chunk);
    } catch (const CudaError&) {
      continue;  // The other chunks may still go back.
    }
  }
}

std::optional<std::vector<Extent>> ChunkStore::take(const std::vector<Extent>& edges,
                                                    std::uint64_t size, Reach reach) {
  auto taken = take_idle(edges, size, reach);
  if (taken || reach == Reach::idle) return taken;
  if (!add_chunk(size, reach)) {
    release(0, 0);
    if (!add_chunk(size, reach)) return std::nullopt;
  }
  return take_idle(edges, size, reach);
}

std::optional<std::vector<Extent>> ChunkStore::take_idle(const std::vector<Extent>& edges,
                                                         std::uint64_t size, Reach reach) {
  std::vector<Piece> pieces;
  const auto offer = [&](const std::vector<Extent>& extents) {
    for (const Extent& extent : extents) {
      pieces.push_back({.extent = extent, .joins = !is_seam(extent.start)});
    }
  };
  offer(edges);
  for (const auto& [start, chunk] : chunks_) {
    offer(idle_.within(reach == Reach::host ? chunk.extent
                                            : Extent{start, start + chunk.device_bytes}));
  }
  const std::optional<Window> window = find_window(std::move(pieces), size, kSmallestPage);
  if (!window) return std::nullopt;
  return idle_.remove({round_down(window->extent.start, kSmallestPage),
                       round_up(window->extent.end, kSmallestPage)});
}

bool ChunkStore::add_chunk(std::uint64_t size, Reach reach) {
  const std::uint64_t room = reach == Reach::host ? source_->room() : source_->device_room();
  const std::uint64_t needed = round_up(size, kSmallestPage);
  if (needed > room) return false;
  const std::uint64_t wanted = std::min(std::max(needed, kSharedChunk), room);
  std::optional<Chunk> chunk = source_->allocate(wanted);
  if (!chunk && wanted > needed) chunk = source_->allocate(needed);
  if (!chunk) return false;

  chunks_.emplace(chunk->extent.start, *chunk);
  idle_.insert(chunk->extent);
  counters_.add_held(chunk->device_bytes);
  counters_.host += chunk->host_bytes;
  ++counters_.takes;
  return true;
}

void ChunkStore::release(std::uint64_t keep_bytes, std::uint64_t least_bytes) {
  std::vector<Chunk> idle;
  for (const auto& [start, chunk] : chunks_) {
    if (idle_.contains(chunk.extent)) idle.push_back(chunk);
  }
  // Largest first, and one that would take the pool below the mark only if the rest fall short.
  std::ranges::stable_sort(idle, std::greater{}, &Chunk::device_bytes);
  std::vector<Chunk> too_large;
  for (const Chunk& chunk : idle) {
    if (chunk.device_bytes <= excess(counters_.held, keep_bytes)) {
      remove(chunk);
    } else {
      too_large.push_back(chunk);
    }
  }
  if (counters_.held <= keep_bytes || too_large.empty()) return;
  if (counters_.held - too_large.back().device_bytes >= least_bytes) remove(too_large.back());
}

void ChunkStore::remove(const Chunk& chunk) {
  source_->free(chunk);
  idle_.remove(chunk.extent);
  counters_.held -= chunk.device_bytes;
  counters_.host -= chunk.host_bytes;
  ++counters_.returns;
  chunks_.erase(chunk.extent.start);
}

/// Freed pages may be scattered over chunks that cannot go back, so they promise nothing.
std::uint64_t ChunkStore::available(std::uint64_t /*freed*/) const {
  std::uint64_t largest = 0;
  std::uint64_t returnable = 0;
  for (const auto& [start, chunk] : chunks_) {
    if (idle_.contains(chunk.extent)) returnable += chunk.device_bytes;
    for (const Extent& run : idle_.within({start, start + chunk.device_bytes})) {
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
