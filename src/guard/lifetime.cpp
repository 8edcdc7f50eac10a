#include "guard/lifetime.hpp"

#include <cstdlib>

#include "guard/call_site.hpp"
#include "guard/python_stack.hpp"
#include "guard/serving.hpp"
#include "guard/work_feed.hpp"

namespace moorage::guard {
namespace {

constinit std::atomic<Monitor*> the_monitor{};
constinit std::atomic<std::uint64_t> born{};
constinit std::atomic<bool> started_here{};

// A child inherits these. It starts a record of its own, because the parent's may be locked.
constinit std::atomic<const Site*> start_site{};  // Set once CUDA is usable.
constinit thread_local const Site* site_of_next_fork = nullptr;
constinit std::atomic<const Site*> fork_site{};  // Set in a child that CUDA cannot work in.
constinit std::atomic<bool> fork_is_settled{};

void before_fork() {
  quietly([] {
    site_of_next_fork = new Site{call_site()};
    // A child that exits runs its parent's handlers, and the CUDA runtime's call the driver. That
    // is not the program's doing. The newest handler runs first, so each fork adds this one anew.
    std::atexit([] { fork_is_settled = true; });
  });
}

void after_fork_in_parent() { delete std::exchange(site_of_next_fork, nullptr); }

/// It must not allocate: another library's allocator may still be locked.
void after_fork_in_child() {
  the_monitor = nullptr;
  if (site_of_next_fork != nullptr) {
    memory_server = nullptr;
    stop_watching_work();
  }
  born = status::now();
  started_here = false;
  fork_site = std::exchange(site_of_next_fork, nullptr);
  fork_is_settled = false;
}

void tell_that_driver_ends() {
  if (const MemoryServer* server = memory_server) server->driver_ends();
}

}  // namespace

Monitor& monitor() {
  Monitor* current = the_monitor.load();
  if (current != nullptr) return *current;
  auto fresh = std::make_unique<Monitor>(born.load());
  return the_monitor.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
}

Monitor* working_monitor() noexcept { return is_broken_by_fork() ? nullptr : the_monitor.load(); }

bool has_started() noexcept { return started_here; }

void note_start(bool usable) noexcept {
  if (started_here || is_broken_by_fork()) return;
  quietly([&] {
    // The driver has just registered the handler in which it shuts down, so this runs right before.
    if (usable) std::atexit(tell_that_driver_ends);
    auto site = std::make_unique<const Site>(call_site());
    monitor().started(*site);
    if (started_here.exchange(true) || !usable) return;
    start_site = site.release();
    // Registered this late so that it runs before an allocator's own handler locks the heap.
    pthread_atfork(before_fork, after_fork_in_parent, nullptr);
  });
}

bool is_broken_by_fork() noexcept { return fork_site.load(std::memory_order_relaxed) != nullptr; }

CUresult note_result(CUresult result) noexcept {
  if (result != CUDA_ERROR_NOT_INITIALIZED || !is_broken_by_fork()) return result;
  if (fork_is_settled.exchange(true)) return result;
  quietly([] {
    if (!python_is_finalizing()) monitor().used_after_fork(*start_site, *fork_site);
  });
  return result;
}

void note_load() noexcept {
  born = status::now();
  pthread_atfork(nullptr, nullptr, after_fork_in_child);
}

void note_exit_call() noexcept {
  abandon_driver_call();
  const MemoryServer* server = memory_server;
  if (server == nullptr) return;
  server->exit_begins();
  if (!is_pools_call()) return;
  // The interrupted call may hold a lock that showing work to the pool would need.
  stop_watching_work();
  is_in_server = is_pool_thread = false;
}

void note_exit() noexcept {
  if (is_broken_by_fork()) return;
  quietly([] {
    const bool watched = std::getenv(status::kRunFolderVariable) != nullptr ||
                         std::getenv(status::kDoctorFolderVariable) != nullptr;
    if (!started_here && watched && driver_is_running()) {
      monitor().missed("it reached the driver by a route that the guard does not see");
    }
    if (watched && has_driver_in_other_namespace()) {
      monitor().missed("it loaded a copy of the driver with dlmopen");
    }
    if (Monitor* current = the_monitor.load()) current->exiting();
  });
}

}  // namespace moorage::guard
