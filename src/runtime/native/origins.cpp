#include "runtime/native/origins.hpp"

#include <algorithm>
#include <utility>

namespace moorage::native {
namespace {

/// The driver reserves a mempool's memory in pieces of this size.
constexpr std::uint64_t kReserveUnit = 32_MiB;
/// Less freed memory than this stays in the pool.
constexpr std::uint64_t kLeastSurplus = 64_MiB;
/// To want memory again this soon after its return is a habit. Mapping costs some 6 ms a GiB.
constexpr std::chrono::seconds kSoon{1};

}  // namespace

void Origin::raise(std::atomic<std::uint64_t>& peak, std::uint64_t bytes) {
  std::uint64_t seen = peak.load();
  while (seen < bytes && !peak.compare_exchange_weak(seen, bytes)) {
  }
}

void Origin::open(Source source, std::uint64_t threshold) {
  source_ = std::move(source);
  is_open_ = true;
  cap_ = UINT64_MAX;
  threshold_ = threshold;
  recent_peak_ = recent_need_ = kept_ = habit_ = used_high_ = reserved_high_ = 0;
  returns_ = {};
  surplus_left_ = 0;
}

void Origin::close() {
  is_open_ = false;
  threshold_ = 0;
}

void Origin::forget_blocks() {
  end_period();
  used_ = 0;
}

std::uint64_t Origin::end_period() {
  const std::uint64_t peak = std::max(recent_peak_.exchange(used()), used());
  for (std::uint64_t* high : {&used_high_, &reserved_high_}) *high = std::max(*high, peak);
  const std::uint64_t needed = std::max(recent_need_.exchange(0), peak);
  kept_ = std::max(kept_.load(), needed);
  return needed;
}

std::uint64_t Origin::used_high() const { return std::max(used_high_, recent_peak_.load()); }

std::uint64_t Origin::reserved() const {
  const std::uint64_t kept =
      std::min(std::max(kept_.load(), recent_peak_.load()), threshold_.load());
  return round_up(std::max(used(), kept), kReserveUnit);
}

std::uint64_t Origin::reserved_high() const {
  return std::max(round_up(std::max(reserved_high_, recent_peak_.load()), kReserveUnit),
                  reserved());
}

void Origin::reset_used_high() {
  end_period();
  used_high_ = 0;
}

void Origin::reset_reserved_high() {
  end_period();
  reserved_high_ = 0;
}

std::uint64_t Origin::kept_above(std::uint64_t bytes) const {
  return excess(kept_, std::max(bytes, used()));
}

void Origin::keep_at_most(std::uint64_t bytes) {
  if (kept_ <= bytes) return;
  begin_return();
  kept_ = bytes;
  habit_ = std::min(habit_.load(), excess(bytes, used()));
  surplus_left_ = surplus();
}

std::uint64_t Origin::level() const {
  return std::max({kept_.load(), recent_peak_.load(), recent_need_.load()});
}

std::uint64_t Origin::surplus() const {
  return excess(level(), std::max(used() + habit_, threshold_.load()));
}

bool Origin::has_surplus() const { return surplus() >= kLeastSurplus; }

bool Origin::needs_look() const {
  const std::uint64_t bytes = surplus();
  return bytes >= kLeastSurplus || bytes < surplus_left_;
}

bool Origin::has_new_surplus() {
  const std::uint64_t bytes = surplus();
  surplus_left_ = std::min(surplus_left_.load(), bytes);
  // What was left lay between live blocks, and the last few of those may free many pages.
  return bytes >= surplus_left_ + kLeastSurplus ||
         (bytes >= kLeastSurplus && 2 * used() < returns_.used_after);
}

bool Origin::has_late_surplus() const { return returns_.has_more_later && has_surplus(); }

void Origin::begin_return() {
  const Clock::time_point now = Clock::now();
  const bool goes_on = now - std::exchange(returns_.time, now) < kSoon;
  returns_.level_before = std::max(level(), goes_on ? returns_.level_before : 0);
  returns_.used_after = used();
  surplus_left_ = surplus();
  returns_.has_more_later = false;
}

void Origin::end_return(std::uint64_t returned_bytes, bool has_more_later) {
  returned_bytes = std::min(returned_bytes, surplus());
  end_period();
  kept_ -= std::min(kept_.load(), returned_bytes);
  // What its habit keeps has not been unused for a period.
  note_need(std::min(kept_.load(), used() + habit_));
  surplus_left_ = surplus();
  returns_.has_more_later = has_more_later;
  returns_.time = Clock::now();
}

void Origin::note_growth() {
  surplus_left_ = std::min(surplus_left_.load(), surplus());
  const std::uint64_t retaken =
      excess(std::min(used(), returns_.level_before), returns_.used_after);
  if (retaken <= habit_ || Clock::now() - returns_.time >= kSoon) return;
  habit_ = retaken;
  returns_.time = Clock::now();
}

pool::Tag Origins::find(const Origin::Source& source) const {
  for (pool::Tag tag = 1; tag < end_; ++tag) {
    if (all_[tag].is_open() && all_[tag].source() == source) return tag;
  }
  return 0;
}

pool::Tag Origins::open(const Origin::Source& source, std::uint64_t threshold) {
  pool::Tag tag = 1;
  const auto is_taken = [](const Origin& one) { return one.is_open() || one.used() > 0; };
  // Closed ones are used again only when there is no fresh one, since what they kept counts.
  if (end_ < kMost) {
    tag = end_++;
  } else {
    while (tag < kMost && is_taken(all_[tag])) ++tag;
    if (tag == kMost) return 0;
  }
  all_[tag].open(source, threshold);
  return tag;
}

}  // namespace moorage::native
