#include "memory/sharing/turns.hpp"

#include <algorithm>
#include <ranges>
#include <vector>

#include "base/bytes.hpp"

namespace moorage::peers {
namespace {

/// One program has been idle far longer than another if it is at least this long,
constexpr std::chrono::minutes kFarLonger{1};
/// and this many times as long.
constexpr int kTimesLonger = 8;

/// The largest part, if all give so as to be level on the host, each up to `most_of` it.
template <typename Most>
std::optional<Loan> largest_even_part(std::span<const Candidate> candidates, std::uint64_t wanted,
                                      const Most& most_of) {
  const auto parts_at = [&](std::uint64_t level) {
    std::vector<std::uint64_t> parts;
    for (const Candidate& one : candidates) {
      parts.push_back(std::min<std::uint64_t>(excess(level, one.on_host), most_of(one)));
    }
    return parts;
  };
  const auto falls_short = [&](std::uint64_t level) {
    std::uint64_t lacking = wanted;
    for (const std::uint64_t part : parts_at(level)) lacking = excess(lacking, part);
    return lacking > 0;
  };
  const auto levels = std::views::iota(std::uint64_t{0}, 2 * kMostBytes);
  const auto level = std::ranges::partition_point(levels, falls_short) - levels.begin();
  const std::vector<std::uint64_t> parts = parts_at(static_cast<std::uint64_t>(level));
  const auto largest = std::ranges::max_element(parts);
  if (*largest == 0) return std::nullopt;
  return Loan{static_cast<std::size_t>(largest - parts.begin()), *largest};
}

}  // namespace

std::optional<Loan> next_loan(std::span<const Candidate> candidates, std::uint64_t wanted,
                              Clock::time_point now, Clock::time_point absent_since) {
  const auto longest_idle = std::ranges::min_element(candidates, {}, [](const Candidate& one) {
    return one.most > 0 ? one.worked_at : Clock::time_point::max();
  });
  if (wanted == 0 || longest_idle == candidates.end() || longest_idle->most == 0) {
    return std::nullopt;
  }
  if (longest_idle->worked_at < absent_since) {
    return Loan{static_cast<std::size_t>(longest_idle - candidates.begin()),
                std::min(wanted, longest_idle->most)};
  }
  const auto into_spares = [](const Candidate& one) {
    return std::min(one.most, one.spare_on_host);
  };
  if (const auto loan = largest_even_part(candidates, wanted, into_spares)) return loan;
  const Clock::duration longest = now - longest_idle->worked_at;
  return largest_even_part(candidates, wanted, [&](const Candidate& one) {
    const bool is_spared = longest >= kFarLonger && longest / kTimesLonger >= now - one.worked_at;
    return is_spared ? 0 : one.most;
  });
}

std::uint64_t bytes_to_give(const PeerRequest& request, const Holdings& lender, bool is_idle) {
  /// Two shares that differ by less than one part in this many of their sum count as level.
  constexpr std::uint64_t kLevel = 16;
  const std::uint64_t wanted = std::min(request.bytes, excess(lender.held, lender.kept));
  if (is_idle || !request.can_page) return wanted;
  const std::uint64_t lead = excess(lender.held, request.held);
  return lead > (lender.held + request.held) / kLevel ? std::min(wanted, lead / 2) : 0;
}

void Rhythm::worked(Clock::time_point now) {
  if (now - worked_at_ >= kLongPause) needs_its_cache_ = false;
  worked_at_ = now;
}

void Rhythm::was_short(Clock::time_point now) {
  worked(now);
  needs_its_cache_ = true;
}

void Rhythm::clashed(Clock::time_point now) {
  if (now >= truce_ends_) {
    truce_ = now < truce_ends_ + truce_ ? std::min(2 * truce_, kLongestTruce) : kShortestTruce;
  }
  truce_ends_ = now + truce_;
}

void Rhythm::gave_way(Clock::time_point now) {
  // Until it has worked again, more loans belong to the same switch.
  if (worked_at_ <= turns_ended_.back()) return;
  std::shift_left(turns_ended_.begin(), turns_ended_.end(), 1);
  turns_ended_.back() = now;
}

bool Rhythm::is_idle(Clock::time_point now) const {
  return now - worked_at_ >= (now < truce_ends_ ? kLongPause : kShortPause);
}

}  // namespace moorage::peers
