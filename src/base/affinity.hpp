#pragma once

#include <sys/types.h>

#include "base/id_set.hpp"

// A thread's CPU mask and memory policy. Threads and processes that it starts inherit both, and
// both survive exec.

namespace moorage {

[[nodiscard]] IdSet thread_cpus();
/// `thread` 0 is the caller. Returns false, with `errno` set, if the kernel refuses.
[[nodiscard]] bool set_thread_cpus(const IdSet& cpus, pid_t thread = 0);

struct MemoryPolicy {
  int mode = 0;  ///< The kernel's MPOL_ value; 0 is the default policy.
  IdSet nodes;

  [[nodiscard]] bool is_strict() const;
};

/// The default policy where the kernel does not say.
[[nodiscard]] MemoryPolicy thread_memory_policy();
/// Containers often forbid this. Pages then come from the node of the CPU that first touches them,
/// which on bound CPUs is nearly as good, so failure is not reported.
void set_thread_memory_policy(const MemoryPolicy& policy);
/// Prefers `nodes` rather than binding to them, so that a full node spills instead of killing the
/// worker. A strict policy that the thread has inherited stays strict.
void prefer_memory_nodes(const IdSet& nodes);

}  // namespace moorage
