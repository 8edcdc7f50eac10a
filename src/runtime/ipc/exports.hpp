#pragma once

#include <vector>

#include "memory/pool/pool.hpp"
#include "runtime/ipc/tickets.hpp"

namespace moorage::peers {

// Each of these three pins the memory, and offers it to other processes until the pin is withdrawn.
// The first call starts a process that serves them. `address` is that of a live block.
[[nodiscard]] moorage_ticket export_block(std::uint64_t address);
[[nodiscard]] moorage_pages export_pages(std::uint64_t address);
/// The region must be in mapped pages.
[[nodiscard]] Handle export_region(const pool::Region& region);

[[nodiscard]] bool is_own(const Ticket& ticket);

/// False if another process may still have the memory open.
[[nodiscard]] bool withdraw_export(pool::PinId pin);
/// The pins for which that was false, and which nobody has open any more. It gives each once.
[[nodiscard]] std::vector<pool::PinId> take_closed_exports(const pool::Pool& owner);
void forget_exports_of(const pool::Pool& owner);

}  // namespace moorage::peers
