#pragma once

#include <string>

#include "status/site.hpp"

namespace moorage::guard {

/// The file name of the nearest native caller that is not mere plumbing: the CUDA runtime, the C
/// library or moorage itself.
[[nodiscard]] std::string calling_library();

/// Where the calling thread is. Call it with no lock held.
[[nodiscard]] status::Site call_site();

/// Whether the library's job is to move data between GPUs, for which it opens their contexts.
[[nodiscard]] bool is_communication_library(std::string_view file_name);

}  // namespace moorage::guard
