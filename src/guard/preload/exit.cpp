// `exit`, which a signal handler may call in the middle of a call to the driver or the pool.

#include <cstdlib>

#include "guard/lifetime.hpp"
#include "guard/preload/next.hpp"

namespace {

constinit moorage::guard::Next<void(int)> next_exit{"exit"};

/// A signal handler must not ask the loader.
[[gnu::constructor]] void find_exit() { static_cast<void>(next_exit.get()); }

}  // namespace

MOORAGE_INTERPOSE void exit(int status) noexcept {
  moorage::guard::note_exit_call();
  next_exit.get()(status);
  __builtin_unreachable();
}
