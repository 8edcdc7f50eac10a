#pragma once

#include <atomic>
#include <chrono>

namespace moorage::peers {

/// How often a process rewrites its card.
inline constexpr std::chrono::milliseconds kTick{100};

/// How long this process waits for others. Only tests change these.
struct Timeouts {
  template <typename Duration>
  using Setting = std::atomic<Duration>;
  using Seconds = std::chrono::seconds;

  /// A process whose card is this old is stopped.
  Setting<std::chrono::milliseconds> silence{Seconds{3}};
  /// For idle pages, which wait only for the work that was queued before their free.
  Setting<Seconds> idle_pages{Seconds{5}};
  /// For live ones, which may need new host pages. Those take some 0.35 s for each GiB.
  Setting<Seconds> live_pages{Seconds{120}};
  /// For a recall, beside the time that its host pages take to make.
  Setting<Seconds> recall{Seconds{5}};
  /// For a borrower to take what it was lent. After that the lender takes back what is unused.
  Setting<std::chrono::milliseconds> taking{Seconds{2}};
};

inline constinit Timeouts timeouts;

}  // namespace moorage::peers
