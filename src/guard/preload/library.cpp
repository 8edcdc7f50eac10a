// Loading and unloading, and what the guard exports that is its own.

#include "guard/behaviours.hpp"
#include "guard/work_feed.hpp"

namespace {

[[gnu::constructor]] void on_load() { moorage::guard::note_load(); }
[[gnu::destructor]] void on_unload() { moorage::guard::note_exit(); }

}  // namespace

extern "C" {

[[gnu::visibility("default")]] extern const moorage::GuardLink moorage_guard_link_v1;
const moorage::GuardLink moorage_guard_link_v1{
    moorage::guard::set_yield, moorage::guard::mark_pool_thread, moorage::guard::outside_use,
    moorage::guard::set_peer_listener};
[[gnu::visibility("default")]] extern const moorage::GuardLinkV2 moorage_guard_link_v2;
const moorage::GuardLinkV2 moorage_guard_link_v2{moorage::guard::listen,
                                                 moorage::guard::serve_with};
[[gnu::visibility("default")]] extern const moorage::GuardLinkV3 moorage_guard_link_v3;
const moorage::GuardLinkV3 moorage_guard_link_v3{
    moorage::guard::watch_work, moorage::guard::unwatched_calls, moorage::guard::calls_so_far,
    moorage::guard::sees_all_work};

/// AddressSanitizer refuses to run after any preloaded library, in case that replaces malloc.
/// A program's own default options take the place of these.
// NOLINTNEXTLINE(bugprone-reserved-identifier): the name is AddressSanitizer's.
[[gnu::visibility("default")]] const char* __asan_default_options() {
  return "verify_asan_link_order=0";
}
}
