#include "memory/pages/pieces.hpp"

#include <algorithm>

#include "memory/pages/attempts.hpp"

namespace moorage::pages {
namespace {

/// Both cover the same addresses. No copy is left queued.
bool copy_pieces(Space& space, std::span<const Backing> from, std::span<const Backing> to,
                 gpu::CopyStream& stream) {
  CUstream handle = stream.handle();
  gpu::Event copied{gpu::Device::Scope::context()};
  const bool is_queued = attempt([&] {
    for (auto source = from.begin(), target = to.begin(); target != to.end();) {
      const auto source_at = space.second_address(source->memory());
      const auto target_at = space.second_address(target->memory());
      if (!source_at || !target_at) return false;
      const Extent both{std::max(source->extent.start, target->extent.start),
                        std::min(source->extent.end, target->extent.end)};
      stream.copy(*target_at + (both.start - target->extent.start),
                  *source_at + (both.start - source->extent.start), both.size());
      if (source->extent.end == both.end) ++source;
      if (target->extent.end == both.end) ++target;
    }
    return true;
  });
  insist(from.front().extent.start, [&] { copied.record_on(handle); });
  insist(from.front().extent.start, [&] { copied.wait(); });
  return is_queued;
}

bool exchange_pieces(Area& area, std::span<const Backing> before, std::span<const Backing> after) {
  const auto unmapped = std::ranges::find_if_not(
      before, [&](const Backing& one) { return attempt([&] { area.unmap(one); }); });
  auto mapped = after.begin();
  while (unmapped == before.end() && mapped != after.end() && area.map(*mapped)) ++mapped;
  if (mapped == after.end()) return true;
  for (const Backing& one : std::span{after.begin(), mapped}) {
    insist(one.extent.start, [&] { area.unmap(one); });
  }
  for (const Backing& one : std::span{before.begin(), unmapped}) {
    insist(one.extent.start, [&] { return area.map(one); });
  }
  return false;
}

}  // namespace

std::vector<Memory> take_pieces(Space& space, std::uint64_t bytes, std::uint64_t piece_bytes,
                                std::span<const Store> stores) {
  // Host memory is slow to make, so none is made for a request that is sure to fail.
  std::uint64_t room = 0;
  for (const Store store : stores) {
    room += space.spare_bytes(store) + space.budget().room(store, kSmallestPage);
  }
  if (bytes > room) return {};
  const std::uint64_t host_spares = space.spare_bytes(Store::host);
  std::vector<Memory> pieces;
  for (const Store store : stores) {
    for (std::optional<Memory> piece; bytes > 0; bytes -= piece->bytes) {
      const auto take = [&] {
        return (piece = space.take(store, std::min(bytes, piece_bytes))).has_value();
      };
      if (!attempt(take)) break;
      pieces.push_back(*piece);
    }
  }
  if (bytes == 0) return pieces;
  for (const Memory& piece : pieces) space.put(piece);
  attempt([&] { space.release_spares(Store::host, host_spares); });
  return {};
}

std::vector<Backing> lay_out(std::span<const Memory> pieces, std::uint64_t start, Area& area) {
  std::vector<Backing> backings;
  for (const Memory& piece : pieces) {
    backings.push_back({.extent = {start, start + piece.bytes},
                        .handle = piece.handle,
                        .store = piece.store,
                        .area = &area,
                        .is_programs = piece.is_programs});
    start += piece.bytes;
  }
  return backings;
}

bool recut(Space& space, std::span<const Backing> before, std::uint64_t piece_bytes, Store to,
           gpu::CopyStream& stream) {
  const Extent extent{before.front().extent.start, before.back().extent.end};
  Area& area = *before.front().area;
  const std::vector<Backing> after =
      lay_out(take_pieces(space, extent.size(), piece_bytes, {&to, 1}), extent.start, area);
  const bool is_done = !after.empty() &&
                       attempt([&] { return copy_pieces(space, before, after, stream); }) &&
                       exchange_pieces(area, before, after);
  if (is_done) space.table().replace(extent, after);
  for (const Backing& unused : is_done ? before : std::span{after}) space.put(unused.memory());
  return is_done;
}

}  // namespace moorage::pages
