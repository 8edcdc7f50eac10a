#include "guard/context_feed.hpp"

#include <algorithm>
#include <vector>

#include "base/mutex.hpp"
#include "guard/lifetime.hpp"

namespace moorage::guard {
namespace {

struct OpenContext {
  CUcontext handle;
  CUdevice device;
  bool is_green;
  int users = 1;
};

struct OpenCapture {
  std::uintptr_t stream;
  CurrentContext context;
};

/// Apart from the replay in `listen`, the listener is called with the mutex let go: it may wait.
struct Feed {
  Mutex<Rank::table> mutex;
  const ContextListener* listener = nullptr;
  bool is_blind = false;
  std::vector<OpenContext> contexts;
  std::vector<OpenCapture> captures;
};

/// Never destroyed, since streams are destroyed during exit too.
Feed& feed() {
  static constinit std::atomic<Feed*> instance{};
  Feed* current = instance.load();
  if (current != nullptr) return *current;
  auto fresh = std::make_unique<Feed>();
  return instance.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
}

/// The legacy stream cannot be captured, so null means the thread's own stream too.
std::uintptr_t key_of(CUstream stream) {
  static constinit thread_local char this_thread = 0;
  const bool is_per_thread = stream == nullptr || stream == CU_STREAM_PER_THREAD;
  return is_per_thread ? reinterpret_cast<std::uintptr_t>(&this_thread)
                       : reinterpret_cast<std::uintptr_t>(stream);
}

/// Runs `change(Feed&)` under the mutex, and then `tell(listener)` if there is a listener.
template <typename Change, typename Tell>
void update(Change change, Tell tell) noexcept {
  if (is_broken_by_fork()) return;
  quietly([&] {
    std::unique_lock lock{feed().mutex};
    change(feed());
    is_any_capture_open = !feed().captures.empty();
    const ContextListener* listener = feed().listener;
    lock.unlock();
    if (listener != nullptr) tell(*listener);
  });
}

void tell_nothing(const ContextListener& /*listener*/) {}

}  // namespace

void listen(const ContextListener* listener) noexcept {
  const auto replay = [&](Feed& state) {
    if (state.listener != nullptr) return;
    state.listener = listener;
    for (const auto [handle, device, is_green, users] : state.contexts) {
      listener->opened(handle, device, is_green);
    }
    for (std::size_t i = 0; i < state.captures.size(); ++i) listener->capture_begins();
    listener->sees_all(!state.is_blind);
  };
  update(replay, tell_nothing);
}

void feed_opened(CUcontext context, CUdevice device, bool is_green) noexcept {
  update([&](Feed& state) { state.contexts.push_back({context, device, is_green}); },
         [&](const ContextListener& listener) { listener.opened(context, device, is_green); });
}

CUdevice device_if_green(CUcontext context) noexcept {
  CUdevice device = -1;
  const auto look = [&](Feed& state) {
    const auto entry = std::ranges::find(state.contexts, context, &OpenContext::handle);
    if (entry != state.contexts.end() && entry->is_green) device = entry->device;
  };
  update(look, tell_nothing);
  return device;
}

int count_users(CUcontext context, int change) noexcept {
  int users = 0;
  const auto count = [&](Feed& state) {
    const auto entry = std::ranges::find(state.contexts, context, &OpenContext::handle);
    if (entry != state.contexts.end() && !entry->is_green) users = entry->users += change;
  };
  update(count, tell_nothing);
  return users;
}

const ContextListener* feed_closing(CUcontext context) noexcept {
  const ContextListener* told = nullptr;
  update([](Feed& /*state*/) {},
         [&](const ContextListener& listener) {
           listener.closing(context);
           told = &listener;
         });
  return told;
}

void feed_closed(const ContextListener* told, CUcontext context, bool is_gone) noexcept {
  if (told != nullptr) told->closed(context, is_gone);
  if (!is_gone) return;
  std::size_t ended = 0;
  const auto forget = [&](Feed& state) {
    // The oldest, for a new context may have the handle already.
    const auto entry = std::ranges::find(state.contexts, context, &OpenContext::handle);
    if (entry != state.contexts.end()) state.contexts.erase(entry);
    ended = std::erase_if(state.captures,
                          [&](OpenCapture one) { return one.context.handle == context; });
  };
  update(forget, [&](const ContextListener& listener) {
    if (told == nullptr) {  // It has arrived meanwhile, and was told that the context is open.
      listener.closing(context);
      listener.closed(context, true);
    }
    for (; ended > 0; --ended) listener.capture_ended();
  });
}

void feed_capture_begins(CUstream stream) noexcept {
  const CurrentContext context = current_context();
  update([&](Feed& state) { state.captures.push_back({key_of(stream), context}); },
         [](const ContextListener& listener) { listener.capture_begins(); });
}

bool is_listed_as_capturing(CUstream stream) noexcept {
  bool is_listed = false;
  const auto look = [&](Feed& state) {
    is_listed = std::ranges::count(state.captures, key_of(stream), &OpenCapture::stream) > 0;
  };
  update(look, tell_nothing);
  return is_listed;
}

void feed_capture_ended(CUstream stream) noexcept {
  bool was_listed = false;
  const auto forget = [&](Feed& state) {
    const auto entry = std::ranges::find(state.captures, key_of(stream), &OpenCapture::stream);
    was_listed = entry != state.captures.end();
    if (was_listed) state.captures.erase(entry);
  };
  update(forget, [&](const ContextListener& listener) {
    if (was_listed) listener.capture_ended();
  });
}

void feed_stream_closing(CUstream stream) noexcept {
  update([](Feed& /*state*/) {},
         [&](const ContextListener& listener) { listener.stream_closing(stream); });
}

void feed_primary_reset(CUdevice device) noexcept {
  std::size_t ended = 0;
  const auto forget = [&](Feed& state) {
    ended = std::erase_if(state.captures, [&](OpenCapture one) {
      const auto& others = state.contexts;
      return one.context.device == device &&
             std::ranges::count(others, one.context.handle, &OpenContext::handle) == 0;
    });
  };
  update(forget, [&](const ContextListener& listener) {
    listener.primary_reset(device);
    for (; ended > 0; --ended) listener.capture_ended();
  });
}

void feed_blindness() noexcept {
  update([](Feed& state) { state.is_blind = true; },
         [](const ContextListener& listener) { listener.sees_all(false); });
}

}  // namespace moorage::guard
