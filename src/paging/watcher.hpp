#pragma once

#include "paging/pager.hpp"

// The process's pagers, and what the guard shows them. Thread-safe.
namespace moorage::paging {

/// Whether this process can move live pages at all: it has a guard, and a driver that is new
/// enough. Needs CUDA started.
[[nodiscard]] bool can_page();
/// Whether it is still true that no work can pass the gate unseen.
[[nodiscard]] bool sees_all_work();
/// Whether a call that began before a pager was engaged is still on its way to the driver.
[[nodiscard]] bool has_unwatched_calls();

/// Gives a shared pool its pager, once it has started. Needs `can_page()` and mapped pages.
void add_pager(pool::Pool& pool, Mode mode);
/// Null if the pool has none.
[[nodiscard]] Pager* pager_of(const pool::Pool& pool);
/// Asks the guard for as much as the pagers now need.
void update_watch();
/// For the process's exit, before the driver's own handler runs.
void stop_pagers();

}  // namespace moorage::paging
