#pragma once

#include "driver/link/work_link.hpp"

// The driver refuses a transfer that leaves its allocation, or that begins in a freed one. It takes
// all of a pool's pages for one allocation, so these refuse in its place. See `MemoryServer`.
namespace moorage::native {

CUresult check_transfer(const Work* work) noexcept;
CUresult check_operands(const Work* node) noexcept;
CUresult check_graph(CUgraph graph) noexcept;

}  // namespace moorage::native
