#pragma once

#include "memory/pool/pool.hpp"
#include "runtime/ipc/messages.hpp"

namespace moorage::peers {

// Each of these three pins the memory, and offers it to other processes until the pin is forgotten.
// The first call starts a thread that serves them. `address` is that of a live block.
[[nodiscard]] moorage_ticket export_block(std::uint64_t address);
[[nodiscard]] moorage_pages export_pages(std::uint64_t address);
/// The region must be in mapped pages.
[[nodiscard]] Handle export_region(const pool::Region& region);

[[nodiscard]] bool is_own(const Ticket& ticket);

void forget_export(pool::PinId pin);
void forget_exports_of(const pool::Pool& owner);
/// For exit, when the driver may be gone.
void stop_serving_exports();

}  // namespace moorage::peers
