#include "runtime/ipc/exports.hpp"

#include <cstring>

#include "driver/gpu/allocations.hpp"
#include "runtime/ipc/offers.hpp"

namespace moorage::peers {
namespace {

struct Export {
  pool::PinId pin = 0;
  Ticket ticket;
};

Export offer(const pool::Region& region) {
  pool::Pool& owner = *region.pool;
  const pool::PinId pin = owner.pin(region);
  pool::BlockPages pages = owner.pages_of(region);
  if (!pages.handles.empty()) return {pin, Offers::get().add(pin, region, std::move(pages))};
  const gpu::Device::Scope scope{owner.device()};
  return {pin,
          {.bytes = pages.extent.size(),
           .offset = region.extent.start - pages.extent.start,
           .legacy = gpu::export_allocation(pages.extent.start)}};
}

}  // namespace

moorage_ticket export_block(std::uint64_t address) {
  return encode(offer(pool::Pool::region_at(address)).ticket);
}

moorage_pages export_pages(std::uint64_t address) {
  auto [pin, ticket] = offer(pool::Pool::region_at(address));
  const std::uint64_t offset = std::exchange(ticket.offset, 0);
  moorage_pages pages =
      ticket.pages > 0 ? Offers::get().pages_of(pin) : moorage_pages{.ticket = encode(ticket)};
  pages.offset = offset;
  std::memcpy(pages.legacy, &ticket.legacy, sizeof pages.legacy);
  return pages;
}

Handle export_region(const pool::Region& region) {
  return {offer(region).ticket, region.extent.size()};
}

bool is_own(const Ticket& ticket) {
  const Offers* offers = Offers::find();
  return offers != nullptr && offers->name() == ticket.server;
}

void forget_export(pool::PinId pin) {
  if (Offers* offers = Offers::find()) offers->forget(pin);
}

void forget_exports_of(const pool::Pool& owner) {
  if (Offers* offers = Offers::find()) offers->forget_all_of(owner);
}

void stop_serving_exports() {
  if (Offers* offers = Offers::find()) offers->stop();
}

}  // namespace moorage::peers
