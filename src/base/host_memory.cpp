#include "base/host_memory.hpp"

#include <unistd.h>

namespace moorage {

std::uint64_t usable_host_bytes() {
  return static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
}

}  // namespace moorage
