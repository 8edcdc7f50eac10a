#pragma once

#include <string>

#include "front/cli/command.hpp"

// Where each option came from. The first three add nothing unless a default was used.

namespace moorage::cli {

/// A table to print after a plan.
[[nodiscard]] std::string origins_table(const Arguments& arguments);
/// A plan's JSON with the member "origins".
[[nodiscard]] std::string with_origins(const std::string& json, const Arguments& arguments);
/// A refusal's message, followed by the origins of the defaults that it mentions.
[[nodiscard]] std::string with_origins_named(const std::string& message,
                                             const Arguments& arguments);

/// For a command that starts no job: the folder of its own flag --commons, or else the user's
/// default. A fault in the defaults is only warned of. Throws `RequestError`.
[[nodiscard]] std::optional<std::string> commons_of(const Arguments& arguments);

}  // namespace moorage::cli
