#pragma once

#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace moorage {

/// Closes every descriptor from `lowest` up. It makes only bare system calls, so a child that
/// shares its parent's memory may use it.
[[gnu::no_sanitize("address", "thread")]] inline void close_from(unsigned long lowest) {
  constexpr long kCloseRange = 436;  // On every architecture, since Linux 5.9.
  if (syscall(kCloseRange, lowest, ~0U, 0) == 0) return;
  rlimit limit{};
  syscall(SYS_prlimit64, 0, RLIMIT_NOFILE, nullptr, &limit);
  constexpr rlim_t kUsualMost = 1 << 20;
  for (rlim_t fd = lowest; fd < limit.rlim_max && fd < kUsualMost; ++fd) syscall(SYS_close, fd);
}

}  // namespace moorage
