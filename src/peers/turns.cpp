#include "peers/turns.hpp"

#include <algorithm>

#include "base/bytes.hpp"

namespace moorage::peers {

std::uint64_t bytes_to_give(const Errand& errand, const Holdings& lender, bool is_idle) {
  /// Two shares that differ by less than one part in this many of their sum count as level.
  constexpr std::uint64_t kLevel = 16;
  const std::uint64_t wanted = std::min(errand.bytes, excess(lender.held, lender.kept));
  if (is_idle || !errand.can_page) return wanted;
  const std::uint64_t lead = excess(lender.held, errand.held);
  return lead > (lender.held + errand.held) / kLevel ? std::min(wanted, lead / 2) : 0;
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

bool Rhythm::is_idle(Clock::time_point now) const {
  return now - worked_at_ >= (now < truce_ends_ ? kLongPause : kShortPause);
}

}  // namespace moorage::peers
