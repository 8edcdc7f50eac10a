#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <span>

#include "base/mutex.hpp"
#include "memory/pool/pool.hpp"

namespace moorage::native {

/// Where the driver would have taken a block from: a context for cuMemAlloc, or a mempool (its own
/// pool, for the stream-ordered calls). A served block's tag is its origin's. Sizes are in bytes,
/// as they were asked for.
class alignas(64) Origin {
 public:
  struct Source {
    int device = 0;
    /// Null for a mempool or the primary context.
    std::shared_ptr<gpu::Context> context;
    CUmemoryPool mempool = nullptr;
    bool is_for_xla = false;  ///< XLA's part of a mempool is counted apart, to hold it to its cap.

    bool operator==(const Source&) const = default;
  };

  // These nine are for any thread.
  [[nodiscard]] bool admits(std::uint64_t bytes) const {
    return bytes <= excess(cap_.load(std::memory_order_relaxed), used());
  }
  void add(std::uint64_t bytes) {
    const std::uint64_t now = used_.fetch_add(bytes, std::memory_order_relaxed) + bytes;
    if (now > recent_peak_.load(std::memory_order_relaxed)) raise(recent_peak_, now);
  }
  /// It takes this much of the pool, with what it has freed and cannot have again yet.
  void note_need(std::uint64_t bytes) { raise(recent_need_, bytes); }
  void subtract(std::uint64_t bytes) { used_.fetch_sub(bytes, std::memory_order_relaxed); }
  [[nodiscard]] std::uint64_t used() const { return used_.load(std::memory_order_relaxed); }
  /// Constant while it has blocks.
  [[nodiscard]] const Source& source() const { return source_; }
  /// What the pool still has of its freed memory, beyond what its threshold or its habit keeps.
  [[nodiscard]] std::uint64_t surplus() const;
  /// Whether that is worth returning.
  [[nodiscard]] bool has_surplus() const;
  /// False if `has_new_surplus` and `has_late_surplus` would be false, and would change nothing.
  [[nodiscard]] bool needs_look() const;

  // The rest need the mutex of `Origins`.
  void open(Source source, std::uint64_t threshold);
  /// Its blocks may live on, and it is not opened again before they have gone.
  void close();
  [[nodiscard]] bool is_open() const { return is_open_; }
  /// All its blocks have been freed behind its back.
  void forget_blocks();
  void set_cap(std::uint64_t bytes) { cap_ = bytes; }
  [[nodiscard]] bool has_cap_of(std::uint64_t bytes) const { return cap_ == bytes; }

  /// The driver would keep this much of what is freed.
  void set_threshold(std::uint64_t bytes) { threshold_ = bytes; }
  [[nodiscard]] std::uint64_t threshold() const { return threshold_; }

  // The figures that the driver would give for a mempool.
  [[nodiscard]] std::uint64_t used_high() const;
  [[nodiscard]] std::uint64_t reserved() const;
  [[nodiscard]] std::uint64_t reserved_high() const;
  void reset_used_high();
  void reset_reserved_high();

  /// Begins a new period. Returns the most that was needed in the last.
  std::uint64_t end_period();
  /// What the pool still has of its freed memory, above `bytes` in all.
  [[nodiscard]] std::uint64_t kept_above(std::uint64_t bytes) const;
  void keep_at_most(std::uint64_t bytes);

  /// What the pool still has of its freed memory.
  [[nodiscard]] std::uint64_t cached() const { return excess(level(), used()); }
  /// Whether its surplus is worth returning, and its frees have changed much since the last try.
  [[nodiscard]] bool has_new_surplus();
  /// Whether it is worth returning, and the last try found it behind queued work.
  [[nodiscard]] bool has_late_surplus() const;
  /// These two come before and after a try.
  void begin_return();
  void end_return(std::uint64_t returned_bytes, bool has_more_later);
  /// The pool has had to find pages for it. Soon after a return, that shows a habit.
  void note_growth();

 private:
  using Clock = std::chrono::steady_clock;

  /// What the pool has for it, used or not.
  [[nodiscard]] std::uint64_t level() const;
  static void raise(std::atomic<std::uint64_t>& peak, std::uint64_t bytes);

  std::atomic<std::uint64_t> used_{0};
  std::atomic<std::uint64_t> recent_peak_{0};
  std::atomic<std::uint64_t> recent_need_{0};
  std::atomic<std::uint64_t> cap_{0};
  Source source_;
  bool is_open_ = false;
  std::atomic<std::uint64_t> threshold_{0};
  std::atomic<std::uint64_t> habit_{0};  ///< The freed bytes that it has shown it takes again.
  // The peaks before the present period.
  std::atomic<std::uint64_t> kept_{0};
  std::uint64_t used_high_ = 0;
  std::uint64_t reserved_high_ = 0;

  /// Of the latest run of returns.
  struct Returns {
    std::uint64_t level_before = 0;
    std::uint64_t used_after = 0;
    bool has_more_later = false;
    Clock::time_point time;
  } returns_;
  std::atomic<std::uint64_t> surplus_left_{0};  ///< By the latest return.
};

/// All origins of the process. Never destroyed.
class Origins {
 public:
  /// A program with more at once leaves the rest with the driver.
  static constexpr pool::Tag kMost = 1024;

  /// For any thread. `tag` is not zero.
  [[nodiscard]] Origin& operator[](pool::Tag tag) { return all_[tag]; }

  /// For any thread too: those that have ever been open.
  [[nodiscard]] std::span<Origin> all() { return std::span{all_}.first(end_).subspan(1); }

  /// Guards the rest. No pool is called under it.
  Mutex<Rank::table> mutex;

  /// Zero if it is not open.
  [[nodiscard]] pool::Tag find(const Origin::Source& source) const;
  /// Zero if there is no room.
  [[nodiscard]] pool::Tag open(const Origin::Source& source, std::uint64_t threshold);

 private:
  std::array<Origin, kMost> all_;
  std::atomic<pool::Tag> end_{1};
};

[[nodiscard]] inline Origins& origins() {
  static auto* const instance = new Origins;
  return *instance;
}

}  // namespace moorage::native
