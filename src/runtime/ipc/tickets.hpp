#pragma once

#include <cuda.h>

#include <algorithm>
#include <cstdint>
#include <optional>

#include "base/socket.hpp"
#include "moorage/moorage.h"

// What an exporter gives out for a block. Nothing here calls the system or the driver.
namespace moorage::peers {

/// It names the exporter's holder, which has the pages for whoever shows the token.
struct Ticket {
  static constexpr std::uint32_t kMagic = 0x3252'4F4D;  // "MOR2"

  std::uint32_t magic = kMagic;
  std::uint32_t holder_process = 0;
  std::uint64_t bytes = 0;   ///< Of all the pages.
  std::uint64_t offset = 0;  ///< Of the block in them.
  Secret holder_name{};
  Secret token{};
  CUipcMemHandle legacy{};
  /// A holder's tickets with the same number are for the same pages.
  std::uint64_t run = 0;

  [[nodiscard]] bool has_holder() const { return run != 0; }
  /// Then `legacy` names an allocation of the driver's, and a holder only knows who has it open.
  [[nodiscard]] bool is_plain() const {
    return !has_holder() || std::ranges::any_of(legacy.reserved, [](char c) { return c != 0; });
  }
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

}  // namespace moorage::peers
