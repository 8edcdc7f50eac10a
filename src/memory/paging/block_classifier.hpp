#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <vector>

#include "memory/paging/history.hpp"

namespace moorage::paging {

/// An address of a live block, among a launch's arguments.
struct Mention {
  Extent block;
  std::uint64_t address = 0;
  std::uint32_t word = 0;  ///< Its place among them.
  bool is_first = false;   ///< In this block's life.
};

/// What one launch is taken to use.
struct Footprint {
  std::vector<Touch> touches;       ///< The best guess, for the policy.
  std::vector<Extent> claims;       ///< What may not move while it runs.
  std::vector<Extent> next_slices;  ///< The claims that later launches will probably use.
};

/// Remembers the large blocks that launches name: which of them last, and how the very large ones
/// are sliced. It knows only numbers.
class BlockClassifier {
 public:
  /// `capacity` is that of the pool, in bytes.
  BlockClassifier(std::uint64_t page_bytes, std::uint64_t capacity)
      : page_bytes_{page_bytes}, capacity_{capacity} {}

  struct Launch {
    std::uint64_t step = 0;
    std::uint64_t kernel = 0;   ///< A hash of the function and its grid.
    std::uint64_t scalars = 0;  ///< A hash of the arguments that are not addresses.
  };
  [[nodiscard]] Footprint footprint(const Launch& launch, std::span<const Mention> mentions);

 private:
  /// The addresses in one block that one argument of one kernel has been given.
  struct Slicing {
    std::set<std::uint64_t> starts;
    std::uint64_t scalars = 0;
    bool scalars_vary = false;
    std::uint64_t tile = 0;  ///< The slices' size, if they are known to tile the block.
  };
  struct Block {
    std::uint64_t end = 0;
    std::uint64_t first_step = 0;
    std::uint64_t last_step = 0;
    bool is_lasting = false;
    std::uint64_t tile = 0;        ///< The latest with which any slicing has tiled it.
    std::uint64_t tile_phase = 0;  ///< Where those slices start, modulo their size.
    std::uint64_t gap = 0;         ///< The latest guess at a slice's size.
    std::map<std::uint64_t, Slicing> slicings;
  };

  Block& note(const Mention& mention, std::uint64_t step);
  void note_death(const Block& block);
  void add_slice(Block& block, const Launch& launch, const Mention& mention,
                 Footprint& footprint) const;
  [[nodiscard]] std::uint64_t tile_of(const Slicing& slicing, Extent block) const;

  std::uint64_t page_bytes_;
  std::uint64_t capacity_;
  std::map<std::uint64_t, Block> blocks_;  ///< By start. One stays until another takes its place.
  // The longest life, in steps, among the latest deaths and among those before them.
  std::uint64_t longest_life_ = 0;
  std::uint64_t longest_life_before_ = 0;
  std::uint64_t deaths_ = 0;
};

}  // namespace moorage::paging
