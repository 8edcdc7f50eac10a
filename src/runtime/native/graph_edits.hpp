#pragma once

#include "driver/link/work_link.hpp"

// Changing an executable graph in a process whose pages have been on the host.
//
// The driver notes whether each end of a copy node is on the GPU or on the host when the node is
// made. It runs the node wherever the pages have gone since, but refuses to replace it by one whose
// ends are on other sides. So a refused change is made again, with pages that seem to be on each
// side in turn. See `MemoryServer`.
namespace moorage::native {

CUresult repeat_graph_change(const GraphChange* change, DriverCall call) noexcept;

}  // namespace moorage::native
