#pragma once

#include "front/cli/command.hpp"
#include "front/replay/access_reader.hpp"

namespace moorage::cli {

/// `moorage replay` for an access log. Returns the exit status.
int replay_accesses(const std::string& path, const AccessLog& log, const Arguments& arguments);

}  // namespace moorage::cli
