#pragma once

#include <string_view>
#include <vector>

#include "memory/sharing/neighbourhood.hpp"

namespace moorage::peers {

/// The pools that a user means by a process id, which includes its descendants, or by a job's name.
/// Throws `Error`, with the cause, if there are none.
[[nodiscard]] std::vector<Neighbour> find_targets(std::vector<Neighbour> all,
                                                  std::string_view target);

/// Reads a size, a share of `whole_bytes`, or "none", which gives `kMostBytes`. Throws
/// `RequestError`.
[[nodiscard]] std::uint64_t parse_limit(std::string_view text, std::uint64_t whole_bytes);

}  // namespace moorage::peers
