#pragma once

#include <cstdint>

#include "peers/cards.hpp"
#include "peers/errands.hpp"

// Who gives up memory when programs take turns on a GPU. Nothing here reads a clock or calls out.
namespace moorage::peers {

/// The bytes, idle or live, that a pool which can page gives to an asker that is short.
///
/// An idle program gives all that is wanted, and so does a busy one if the asker would fail
/// otherwise. Between two busy ones that can page, the larger gives until they are level. Since
/// it never ends up the smaller, nothing flows back.
[[nodiscard]] std::uint64_t bytes_to_give(const Errand& errand, const Holdings& lender,
                                          bool is_idle);

/// Tells a program that has finished from one that only pauses. Not thread-safe.
class Rhythm {
 public:
  /// A pause that ends a program's turn, unless another has lately wanted the GPU at the same time.
  static constexpr std::chrono::milliseconds kShortPause{50};
  /// One that ends it in any case.
  static constexpr std::chrono::seconds kLongPause{2};

  explicit Rhythm(Clock::time_point now) : worked_at_{now} {}

  void worked(Clock::time_point now);
  /// It had to borrow, which shows that it needs the pages that it frees between its steps.
  void was_short(Clock::time_point now);
  /// It and another program have wanted the same memory at the same moment.
  void clashed(Clock::time_point now);

  [[nodiscard]] Clock::time_point worked_at() const { return worked_at_; }
  [[nodiscard]] bool is_idle(Clock::time_point now) const;
  /// Whether it has been short since its last long pause.
  [[nodiscard]] bool needs_its_cache() const { return needs_its_cache_; }

 private:
  static constexpr std::chrono::seconds kShortestTruce{4};
  static constexpr std::chrono::seconds kLongestTruce{128};

  Clock::time_point worked_at_;
  bool needs_its_cache_ = false;
  /// After a clash, only a long pause counts. This doubles when clashes resume as soon as it ends.
  std::chrono::seconds truce_ = kShortestTruce;
  Clock::time_point truce_ends_ = Clock::time_point::min();
};

}  // namespace moorage::peers
