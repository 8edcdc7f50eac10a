#include "job/launch/event_loop.hpp"

#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "base/error.hpp"

namespace moorage {

void EventLoop::on_readable(int fd, Callback callback, Condition wanted) {
  watches_[fd] = {POLLIN, std::move(callback), std::move(wanted)};
}

void EventLoop::on_writable(int fd, Callback callback, Condition wanted) {
  watches_[fd] = {POLLOUT, std::move(callback), std::move(wanted)};
}

EventLoop::Timer EventLoop::after(Clock::duration delay, Callback callback) {
  const Timer timer{Clock::now() + delay, ++timers_made_};
  timers_[timer] = std::move(callback);
  return timer;
}

void EventLoop::run_until(const Condition& done) {
  while (!done()) run_once();
}

void EventLoop::run_once() {
  // poll, not epoll: standard output may be a regular file, which epoll refuses.
  std::vector<pollfd> polled;
  for (const auto& [fd, watch] : watches_) {
    if (!watch.wanted || watch.wanted()) polled.push_back({fd, watch.events, 0});
  }
  int timeout_ms = -1;
  if (!timers_.empty()) {
    const auto left =
        std::chrono::ceil<std::chrono::milliseconds>(timers_.begin()->first.first - Clock::now());
    timeout_ms = static_cast<int>(std::clamp<std::int64_t>(left.count(), 0, INT32_MAX));
  }
  if (poll(polled.data(), polled.size(), timeout_ms) < 0 && errno != EINTR) {
    throw_errno("cannot wait for the workers");
  }

  for (const pollfd& entry : polled) {
    const auto watch = entry.revents == 0 ? watches_.end() : watches_.find(entry.fd);
    if (watch == watches_.end()) continue;
    const Callback callback = watch->second.callback;  // It may forget its own watch.
    callback();
  }
  const Clock::time_point now = Clock::now();
  while (!timers_.empty() && timers_.begin()->first.first <= now) {
    timers_.extract(timers_.begin()).mapped()();
  }
}

}  // namespace moorage
