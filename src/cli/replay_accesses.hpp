#pragma once

#include "cli/command.hpp"
#include "replay/access_reader.hpp"

namespace moorage::cli {

/// `moorage replay` for an access log. Returns the exit status.
int replay_accesses(const AccessLog& log, const Arguments& arguments);

}  // namespace moorage::cli
