#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/socket.hpp"
#include "moorage/moorage.h"

// What processes tell each other to share memory. Nothing here calls the system or the driver.
//
// The exporter gives out a ticket. The importer connects to the socket that it names and sends a
// request. The exporter replies with a file descriptor for each page, a few in each message, and
// the importer acknowledges each message. An exporter that does not know the token hangs up.
namespace moorage::peers {

/// Its layout is that of the first release, with `run` added where that has zeros.
struct Ticket {
  static constexpr std::uint32_t kMagic = 0x3152'4F4D;  // "MOR1"

  std::uint32_t magic = kMagic;
  std::uint32_t pages = 0;   ///< Zero for a plain allocation, which `legacy` names.
  std::uint64_t bytes = 0;   ///< Of all the pages.
  std::uint64_t offset = 0;  ///< Of the block in them.
  Secret server{};
  Secret token{};
  CUipcMemHandle legacy{};
  /// Unless it is zero, a server's tickets with the same number are for the same pages.
  std::uint64_t run = 0;

  [[nodiscard]] std::uint64_t page_bytes() const { return bytes / pages; }
};

[[nodiscard]] moorage_ticket encode(const Ticket& ticket);
/// Nothing unless an exporter could have written it.
[[nodiscard]] std::optional<Ticket> decode(const moorage_ticket& bytes);

/// What we put in a CUipcMemHandle. The driver refuses to open it.
struct Handle {
  Ticket ticket;  ///< Of pages, with an offset in the first.
  std::uint64_t block_bytes = 0;
};

[[nodiscard]] CUipcMemHandle encode(const Handle& handle);
/// Nothing unless it is one of ours.
[[nodiscard]] std::optional<Handle> decode(const CUipcMemHandle& bytes);

struct Request {
  Secret token{};
  bool has_pages = false;  ///< It asks only whether the token is still good.
};

[[nodiscard]] std::string encode(const Request& request);
[[nodiscard]] std::optional<Request> decode_request(std::string_view bytes);

/// The one byte of a reply.
enum class Reply : std::uint8_t { pages, still_good, out_of_descriptors, driver_refused };

/// Throws `Error`, with the true cause, unless these bytes and descriptors are a right reply to an
/// importer that still lacks `missing_pages`. There are no bytes if the exporter hung up.
void check_reply(std::string_view bytes, std::size_t descriptors, std::size_t missing_pages);

}  // namespace moorage::peers
