#pragma once

#include <string>

#include "front/view/run.hpp"

namespace moorage::view {

/// One HTML page, with no script and nothing to fetch.
[[nodiscard]] std::string report_page(const Run& run);

}  // namespace moorage::view
