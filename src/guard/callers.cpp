// Unwinding takes microseconds, far more than an allocation does. But the frames between us and a
// call site have the same sizes each time, so its return addresses are always found at the same
// distances up the stack. A wrong guess here only counts memory under the wrong name.
#include "guard/callers.hpp"

#include <array>
#include <cstdint>
#include <string>

#include "guard/call_site.hpp"
#include "guard/lifetime.hpp"

namespace moorage::guard {
namespace {

using Word = std::uintptr_t;

/// A return address, and its place in words above our frame.
struct StackMark {
  std::size_t distance = 0;
  Word value = 0;
};

struct KnownSite {
  /// The return out of the guard. Only if that matches is the stack known to reach the other.
  StackMark exit;
  StackMark site;
  const char* library = nullptr;
};

constexpr std::size_t kFarthestMark = 1024;

constinit thread_local std::array<KnownSite, 8> known_sites{};
constinit thread_local unsigned next_known_site = 0;

[[gnu::no_sanitize("address", "thread")]] bool is_at(const Word* frame, StackMark mark) {
  // On Arm, a function may sign its return address in the top 16 bits before it saves it.
  return (frame[mark.distance] ^ mark.value) << 16 == 0;
}

/// Its value is zero if it is not there.
StackMark mark_of(const Word* frame, CallerFrame caller) {
  const auto words =
      static_cast<std::size_t>(caller.stack - reinterpret_cast<Word>(frame)) / sizeof(Word);
  for (std::size_t distance = words; words <= kFarthestMark && distance-- > 0;) {
    if (is_at(frame, {distance, caller.address})) return {distance, caller.address};
  }
  return {};
}

/// A list that only grows, so it needs no lock. Two threads that add one name at once both look
/// again, and the second finds the first's.
const char* interned(const std::string& name) {
  struct Node {
    std::string name;
    const Node* next;
  };
  static constinit std::atomic<const Node*> newest{};
  for (const Node* head = newest.load();;) {
    for (const Node* node = head; node != nullptr; node = node->next) {
      if (node->name == name) return node->name.c_str();
    }
    auto fresh = std::make_unique<Node>(Node{name, head});
    if (newest.compare_exchange_strong(head, fresh.get())) return fresh.release()->name.c_str();
  }
}

[[gnu::noinline]] const char* learn_site(const Word* frame) {
  const char* library = nullptr;
  quietly([&] {
    const NativeCaller caller = native_caller();
    library = interned(caller.library);
    const KnownSite site{mark_of(frame, caller.exit), mark_of(frame, caller.site), library};
    if (site.exit.value == 0 || site.site.value == 0) return;
    known_sites[next_known_site++ % known_sites.size()] = site;
  });
  return library;
}

}  // namespace

[[gnu::noinline]] const char* known_calling_library() noexcept {
  const auto* frame = static_cast<const Word*>(__builtin_frame_address(0));
  for (const KnownSite& known : known_sites) {
    if (known.library == nullptr) break;
    if (is_at(frame, known.exit) && is_at(frame, known.site)) return known.library;
  }
  // Not a jump, which would give up the frame.
  const char* volatile library = learn_site(frame);
  return library;
}

}  // namespace moorage::guard
