#include "simulator/cuda/timeline.hpp"

#include <algorithm>
#include <random>
#include <utility>

namespace moorage::simulated {
namespace {

bool all_reached(const std::vector<Point>& points) {
  return std::ranges::all_of(points, &Point::reached);
}

/// Lets the steps before the points run, and those that they wait for.
void allow(std::vector<Point> points) {
  std::map<const Stream*, std::uint64_t> visited;
  while (!points.empty()) {
    const Point point = std::move(points.back());
    points.pop_back();
    if (point.reached()) continue;
    Stream& stream = *point.stream;
    stream.allowed = std::max(stream.allowed, point.steps);
    std::uint64_t& next = visited.try_emplace(&stream, stream.done).first->second;
    for (; next < point.steps; ++next) {
      const std::vector<Point>& after = stream.queue[next - stream.done].after;
      points.insert(points.end(), after.begin(), after.end());
    }
  }
}

void finish_step(Stream& stream) {
  stream.queue.pop_front();
  ++stream.done;
}

}  // namespace

bool Point::reached() const { return !stream || stream->done >= steps; }

void Timeline::submit(Stream& stream, Step step) {
  if (stream.queue.empty()) busy_.push_back(stream.shared_from_this());
  stream.queue.push_back(std::move(step));
  run();
}

bool Timeline::run_one(const std::shared_ptr<Stream>& stream) {
  if (stream->queue.empty() || stream->in_host_step) return false;
  if ((stream->held || lags_) && stream->done >= stream->allowed) return false;
  Step& step = stream->queue.front();
  if (!all_reached(step.after)) return false;
  for (const Point& point : std::exchange(step.after, {})) {
    if (point.stream)
      stream->nanoseconds = std::max(stream->nanoseconds, point.stream->nanoseconds);
  }
  if (step.on_host) {
    stream->in_host_step = true;
    call_on_host(std::move(step.action), [this, stream] {
      stream->in_host_step = false;
      finish_step(*stream);
      run();
    });
    return false;
  }
  running_ = stream.get();
  if (step.action) step.action();
  if (std::exchange(repeats_, false)) return false;
  finish_step(*stream);
  return true;
}

void Timeline::run() {
  for (bool moved = true; moved;) {
    moved = false;
    for (const auto& stream : busy_) {
      while (run_one(stream)) moved = true;
    }
  }
  std::erase_if(busy_, [](const auto& stream) { return stream->queue.empty(); });
  progress_.notify_all();
}

void Timeline::reach(const std::vector<Point>& points) {
  allow(points);
  run();
  progress_.wait(mutex_, [&] { return all_reached(points); });
}

void Timeline::call_on_host(std::function<void()> code, std::function<void()> finish) {
  std::thread thread{[this, code = std::move(code), finish = std::move(finish)] {
    code();
    const std::lock_guard lock{mutex_};
    if (finish) finish();
    host_threads_.erase(std::this_thread::get_id());
    progress_.notify_all();
  }};
  host_threads_.insert(thread.get_id());
  thread.detach();
}

bool Timeline::repeat_within(std::chrono::milliseconds limit) {
  const auto now = std::chrono::steady_clock::now();
  auto& since = running_->queue.front().repeating_since;
  if (!since) since = now;
  repeats_ = now - *since < limit;
  // The host may write what the step waits for, and time passes, without any call.
  if (repeats_ && !std::exchange(has_alarm_, true)) {
    std::thread{[this] {
      std::this_thread::sleep_for(std::chrono::milliseconds{2});
      const std::lock_guard lock{mutex_};
      has_alarm_ = false;
      run();
    }}.detach();
  }
  return repeats_;
}

void Timeline::lag(std::uint64_t seed) {
  if (std::exchange(lags_, true)) return;
  std::thread{[this, random = std::mt19937_64{seed}]() mutable {
    while (true) {
      std::this_thread::sleep_for(std::chrono::microseconds{random() % 200});
      const std::lock_guard lock{mutex_};
      progress_.wait(mutex_, [this] { return !busy_.empty(); });
      Stream& stream = *busy_[random() % busy_.size()];
      if (stream.held) continue;
      const std::uint64_t steps = std::min<std::uint64_t>(1 + random() % 8, stream.queue.size());
      stream.allowed = std::max(stream.allowed, stream.done + steps);
      run();
    }
  }}.detach();
}

void Timeline::settle() {
  progress_.wait(mutex_, [this] { return host_threads_.empty(); });
}

const Stream* Timeline::user_of(Range range, bool even_if_it_may_lose_memory) const {
  const auto overlaps = [&](const Range& touched) { return touched.overlaps(range); };
  for (const auto& stream : busy_) {
    for (const Step& step : stream->queue) {
      if (step.may_lose_memory && !even_if_it_may_lose_memory) continue;
      if (std::ranges::any_of(step.touches, overlaps)) return stream.get();
    }
  }
  return nullptr;
}

bool Timeline::in_host_code() const { return host_threads_.contains(std::this_thread::get_id()); }

}  // namespace moorage::simulated
