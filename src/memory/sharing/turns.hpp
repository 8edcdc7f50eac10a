#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "memory/sharing/cards.hpp"
#include "memory/sharing/requests.hpp"

// Who gives up memory when programs take turns on a GPU. Nothing here reads a clock or calls out.
namespace moorage::peers {

/// The bytes, idle or live, that a pool which can page gives to an asker that is short.
///
/// An idle program gives all that is wanted, and so does a busy one if the asker would fail
/// otherwise. Between two busy ones that can page, the larger gives until they are level. Since
/// it never ends up the smaller, nothing flows back.
[[nodiscard]] std::uint64_t bytes_to_give(const PeerRequest& request, const Holdings& lender,
                                          bool is_idle);

/// A program that could give up live pages. Sizes are in bytes.
struct Candidate {
  std::uint64_t most = 0;           ///< What it could give.
  std::uint64_t on_host = 0;        ///< What it has there already.
  std::uint64_t spare_on_host = 0;  ///< Host pages that it has made and is not using.
  Clock::time_point worked_at;
};

struct Loan {
  std::size_t lender = 0;  ///< Its place among the candidates.
  std::uint64_t bytes = 0;
};

/// Whom to ask next, of programs that are taken to be idle, and for what part of `wanted`. Nothing
/// if none can give. They come in this order:
///
/// 1. One that has not worked since `absent_since`, and so has dropped out of the turns.
/// 2. Those with spare host pages, as far as these go. Making one takes as long as ten copies.
/// 3. Those that have been idle far longer than the rest.
/// 4. The rest.
///
/// Within each of the last three, they give so as to have equally much on the host. Each keeps its
/// host pages for its next time there, so that takes the fewest: for n programs that overfill the
/// GPU by d, n / (n - 1) times d. It also bounds what any of them must fetch at its next turn.
[[nodiscard]] std::optional<Loan> next_loan(std::span<const Candidate> candidates,
                                            std::uint64_t wanted, Clock::time_point now,
                                            Clock::time_point absent_since = {});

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
  /// It has given up live pages, which ends its turn.
  void gave_way(Clock::time_point now);

  [[nodiscard]] Clock::time_point worked_at() const { return worked_at_; }
  [[nodiscard]] bool is_idle(Clock::time_point now) const;
  /// Whether it has been short since its last long pause.
  [[nodiscard]] bool needs_its_cache() const { return needs_its_cache_; }
  /// Whoever has not worked since then has missed `kManyTurns` of this program's turns.
  [[nodiscard]] Clock::time_point many_turns_ago() const { return turns_ended_.front(); }

  /// About this many switches take as long as making host pages for a program that sits them out,
  /// and making them for the others again if it returns.
  static constexpr std::size_t kManyTurns = 16;

 private:
  static constexpr std::chrono::seconds kShortestTruce{4};
  static constexpr std::chrono::seconds kLongestTruce{128};

  Clock::time_point worked_at_;
  bool needs_its_cache_ = false;
  /// After a clash, only a long pause counts. This doubles when clashes resume as soon as it ends.
  std::chrono::seconds truce_ = kShortestTruce;
  Clock::time_point truce_ends_ = Clock::time_point::min();
  std::array<Clock::time_point, kManyTurns> turns_ended_{};  ///< The oldest first.
};

}  // namespace moorage::peers
