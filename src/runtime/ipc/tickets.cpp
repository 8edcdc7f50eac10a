#include "runtime/ipc/tickets.hpp"

#include <bit>

#include "base/legacy_handle.hpp"
#include "memory/fit/range_heap.hpp"

namespace moorage::peers {
namespace {

struct PackedHandle {
  std::uint32_t magic;
  std::uint32_t holder_process;
  std::uint32_t smallest_pages;
  std::uint32_t offset;
  std::uint64_t block_bytes;
  std::uint64_t run;
  Secret holder_name;
  Secret token;
};

bool is_possible(const Ticket& ticket) {
  if (ticket.offset >= ticket.bytes || ticket.bytes > pool::RangeHeap::kMaxSize) return false;
  return ticket.is_plain() || ticket.bytes % pool::kSmallestPage == 0;
}

}  // namespace

moorage_ticket encode(const Ticket& ticket) { return std::bit_cast<moorage_ticket>(ticket); }

std::optional<Ticket> decode(const moorage_ticket& bytes) {
  const auto ticket = std::bit_cast<Ticket>(bytes);
  if (ticket.magic != Ticket::kMagic || !is_possible(ticket)) return std::nullopt;
  return ticket;
}

CUipcMemHandle encode(const Handle& handle) {
  const Ticket& ticket = handle.ticket;
  return std::bit_cast<CUipcMemHandle>(
      PackedHandle{.magic = kLegacyHandleMagic,
                   .holder_process = ticket.holder_process,
                   .smallest_pages = static_cast<std::uint32_t>(ticket.bytes / pool::kSmallestPage),
                   .offset = static_cast<std::uint32_t>(ticket.offset),
                   .block_bytes = handle.block_bytes,
                   .run = ticket.run,
                   .holder_name = ticket.holder_name,
                   .token = ticket.token});
}

std::optional<Handle> decode(const CUipcMemHandle& bytes) {
  const auto packed = std::bit_cast<PackedHandle>(bytes);
  const Ticket ticket{.holder_process = packed.holder_process,
                      .bytes = packed.smallest_pages * pool::kSmallestPage,
                      .offset = packed.offset,
                      .holder_name = packed.holder_name,
                      .token = packed.token,
                      .run = packed.run};
  if (packed.magic != kLegacyHandleMagic || ticket.is_plain() || !is_possible(ticket) ||
      packed.block_bytes == 0 || packed.block_bytes > ticket.bytes - ticket.offset) {
    return std::nullopt;
  }
  return Handle{ticket, packed.block_bytes};
}

}  // namespace moorage::peers
