#pragma once

#include <chrono>
#include <functional>
#include <map>

namespace moorage {

/// Sleeps until a descriptor is ready or a timer is due. One thread; callbacks must not block, and
/// may add and remove watches and timers.
class EventLoop {
 public:
  using Callback = std::function<void()>;
  using Condition = std::function<bool()>;
  using Clock = std::chrono::steady_clock;
  using Timer = std::pair<Clock::time_point, unsigned>;

  /// Calls back while `fd` is readable or closed, and `wanted`, if there is one, holds.
  void on_readable(int fd, Callback callback, Condition wanted = {});
  void on_writable(int fd, Callback callback, Condition wanted);
  /// Call this before closing `fd`.
  void forget(int fd) { watches_.erase(fd); }

  /// Calls back once.
  Timer after(Clock::duration delay, Callback callback);
  void cancel(const Timer& timer) { timers_.erase(timer); }

  void run_until(const Condition& done);

 private:
  struct Watch {
    short events;
    Callback callback;
    Condition wanted;
  };

  void run_once();

  std::map<int, Watch> watches_;
  std::map<Timer, Callback> timers_;
  unsigned timers_made_ = 0;
};

}  // namespace moorage
