#include "runtime/ipc/messages.hpp"

#include <algorithm>
#include <bit>

#include "base/error.hpp"
#include "base/legacy_handle.hpp"
#include "memory/fit/range_heap.hpp"

namespace moorage::peers {
namespace {

struct PackedHandle {
  std::uint32_t magic;
  std::uint32_t pages;
  std::uint32_t page_bytes;
  std::uint32_t offset;
  std::uint64_t block_bytes;
  std::uint64_t run;
  Secret server;
  Secret token;
};

constexpr char kHasPages = '?';

bool is_possible(const Ticket& ticket) {
  if (ticket.offset >= ticket.bytes || ticket.bytes > pool::RangeHeap::kMaxSize) return false;
  return ticket.pages == 0 ||
         (ticket.bytes % ticket.pages == 0 && std::has_single_bit(ticket.page_bytes()) &&
          ticket.page_bytes() >= pool::kSmallestPage);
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
                   .pages = ticket.pages,
                   .page_bytes = static_cast<std::uint32_t>(ticket.page_bytes()),
                   .offset = static_cast<std::uint32_t>(ticket.offset),
                   .block_bytes = handle.block_bytes,
                   .run = ticket.run,
                   .server = ticket.server,
                   .token = ticket.token});
}

std::optional<Handle> decode(const CUipcMemHandle& bytes) {
  const auto packed = std::bit_cast<PackedHandle>(bytes);
  const Ticket ticket{.pages = packed.pages,
                      .bytes = std::uint64_t{packed.pages} * packed.page_bytes,
                      .offset = packed.offset,
                      .server = packed.server,
                      .token = packed.token,
                      .run = packed.run};
  if (packed.magic != kLegacyHandleMagic || !is_possible(ticket) || packed.block_bytes == 0 ||
      packed.block_bytes > ticket.bytes - ticket.offset) {
    return std::nullopt;
  }
  return Handle{ticket, packed.block_bytes};
}

std::string encode(const Request& request) {
  std::string bytes{request.token.begin(), request.token.end()};
  if (request.has_pages) bytes += kHasPages;
  return bytes;
}

std::optional<Request> decode_request(std::string_view bytes) {
  Request request{.has_pages = bytes.size() == sizeof(Secret) + 1 && bytes.back() == kHasPages};
  if (bytes.size() != sizeof(Secret) && !request.has_pages) return std::nullopt;
  std::copy_n(bytes.begin(), sizeof(Secret), request.token.begin());
  return request;
}

void check_reply(std::string_view bytes, std::size_t descriptors, std::size_t missing_pages) {
  const auto is = [&](Reply reply) {
    return bytes.size() == 1 && bytes.front() == static_cast<char>(reply);
  };
  if (is(Reply::pages) && descriptors > 0 && descriptors <= missing_pages) return;
  if (is(Reply::still_good) && descriptors == 0 && missing_pages == 0) return;
  if (bytes.empty()) {
    throw Error{
        "cannot reach the shared block: it has been freed, or the process that sent it has ended; "
        "that process must keep running, and keep the block alive"};
  }
  if (is(Reply::out_of_descriptors)) {
    throw Error{
        "the process that sent the shared block has too many open files to pass it on; raise "
        "`ulimit -n` for that process"};
  }
  if (is(Reply::driver_refused)) {
    throw Error{"the driver refused to export the shared block's pages; send a copy"};
  }
  throw Error{
      "the process that sent the shared block gave a reply that does not fit the ticket; use the "
      "same release of moorage in both processes"};
}

}  // namespace moorage::peers
