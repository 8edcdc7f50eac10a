#pragma once

#include <string_view>
#include <vector>

#include "memory/sharing/neighbourhood.hpp"
#include "records/process_ids.hpp"

namespace moorage::peers {

/// The card with the ids and the job's name that hold in this process's PID namespace.
[[nodiscard]] Card renumbered(Card card, status::Renumbering& renumbering);

/// The pools that a user means by a process id of this PID namespace, which includes its
/// descendants, or by a job's name. Their cards are `renumbered`.
/// Throws `Error`, with the cause, if there are none.
[[nodiscard]] std::vector<Neighbour> find_targets(std::vector<Neighbour> all,
                                                  std::string_view target);

/// Reads a size, a share of `whole_bytes`, or "none", which gives `kMostBytes`. Throws
/// `RequestError`.
[[nodiscard]] std::uint64_t parse_limit(std::string_view text, std::uint64_t whole_bytes);

}  // namespace moorage::peers
