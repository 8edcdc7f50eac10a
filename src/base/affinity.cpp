#include "base/affinity.hpp"

#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <limits>

#include "base/error.hpp"

namespace moorage {
namespace {

constexpr std::size_t kWordBits = std::numeric_limits<unsigned long>::digits;
constexpr std::size_t kMostNodes = 1024;
constexpr int kPreferredMany = 5;  // MPOL_PREFERRED_MANY, which headers before Linux 5.15 lack.

}  // namespace

IdSet thread_cpus() {
  std::vector<unsigned long> mask((IdSet::kMaxId + 1) / kWordBits);
  if (sched_getaffinity(0, mask.size() * sizeof mask[0],
                        reinterpret_cast<cpu_set_t*>(mask.data())) != 0) {
    throw_errno("cannot read this process's CPUs");
  }
  return IdSet::from_mask(mask);
}

bool set_thread_cpus(const IdSet& cpus, pid_t thread) {
  const std::vector<unsigned long> mask = cpus.mask();
  return sched_setaffinity(thread, mask.size() * sizeof mask[0],
                           reinterpret_cast<const cpu_set_t*>(mask.data())) == 0;
}

bool MemoryPolicy::is_strict() const { return (mode & ~MPOL_MODE_FLAGS) == MPOL_BIND; }

MemoryPolicy thread_memory_policy() {
  std::vector<unsigned long> mask(kMostNodes / kWordBits);
  int mode = 0;
  if (syscall(SYS_get_mempolicy, &mode, mask.data(), kMostNodes, nullptr, 0) != 0) return {};
  return {mode, IdSet::from_mask(mask)};
}

void set_thread_memory_policy(const MemoryPolicy& policy) {
  const std::vector<unsigned long> mask = policy.nodes.mask();
  // The kernel reads one bit fewer than it is told.
  syscall(SYS_set_mempolicy, policy.mode, mask.data(),
          mask.empty() ? 0 : mask.size() * kWordBits + 1);
}

void prefer_memory_nodes(const IdSet& nodes) {
  if (nodes.empty()) return;
  const int preference = nodes.size() == 1 ? MPOL_PREFERRED : kPreferredMany;
  set_thread_memory_policy({thread_memory_policy().is_strict() ? MPOL_BIND : preference, nodes});
}

}  // namespace moorage
