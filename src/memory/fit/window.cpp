#include "memory/fit/window.hpp"

#include <algorithm>
#include <span>
#include <tuple>

#include "base/bytes.hpp"

namespace moorage::pool {
namespace {

/// Adjacent pieces, with the unbacked bytes before each.
class Run {
 public:
  explicit Run(std::span<const Piece> pieces) : pieces_{pieces} {
    std::uint64_t unbacked = 0;
    for (const Piece& piece : pieces) {
      unbacked_before_.push_back(unbacked);
      unbacked += piece.backed ? 0 : piece.extent.size();
    }
  }

  [[nodiscard]] std::uint64_t missing(Extent window, std::uint64_t page_bytes) const {
    return unbacked_below(round_up(window.end, page_bytes)) -
           unbacked_below(round_down(window.start, page_bytes));
  }

 private:
  [[nodiscard]] std::uint64_t unbacked_below(std::uint64_t address) const {
    const auto after = std::ranges::partition_point(
        pieces_, [&](const Piece& piece) { return piece.extent.start < address; });
    if (after == pieces_.begin()) return 0;
    const auto index = static_cast<std::size_t>(after - pieces_.begin()) - 1;
    const Piece& last = pieces_[index];
    return unbacked_before_[index] +
           (last.backed ? 0 : std::min(address, last.extent.end) - last.extent.start);
  }

  std::span<const Piece> pieces_;
  std::vector<std::uint64_t> unbacked_before_;
};

}  // namespace

std::optional<Window> find_window(std::vector<Piece> pieces, std::uint64_t size,
                                  std::uint64_t page_bytes) {
  std::ranges::sort(pieces, {}, [](const Piece& piece) { return piece.extent.start; });
  std::optional<std::tuple<std::uint64_t, std::uint64_t, std::uint64_t>> best;
  for (auto first = pieces.begin(), last = first; first != pieces.end(); first = last) {
    Extent bounds = first->extent;
    for (++last; last != pieces.end() && last->joins && last->extent.start == bounds.end; ++last) {
      bounds.end = last->extent.end;
    }
    if (bounds.size() < size) continue;

    // Sliding a window changes what it misses only where one of its ends meets a piece's end.
    const Run run{{first, last}};
    for (auto piece = first; piece != last; ++piece) {
      for (const std::uint64_t start : {piece->extent.start, excess(piece->extent.end, size)}) {
        if (start < bounds.start || start + size > bounds.end) continue;
        const std::tuple rank{run.missing({start, start + size}, page_bytes), bounds.size(), start};
        if (!best || rank < *best) best = rank;
      }
    }
  }
  if (!best) return std::nullopt;
  const auto [missing, run_size, start] = *best;
  return Window{{start, start + size}, missing};
}

}  // namespace moorage::pool
