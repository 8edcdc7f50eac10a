#pragma once

#include "moorage/moorage.h"
#include "pool/page_store.hpp"

namespace moorage::pool {

class Pool;

/// Offers the block at `address` to other processes, until it is forgotten. The first call starts
/// a thread that serves them. Needs a Device::Scope.
[[nodiscard]] moorage_ticket export_pages(std::uint64_t address, BlockPages pages,
                                          CUcontext context, const Pool* owner);
void forget_export(std::uint64_t address);
void forget_exports_of(const Pool* owner);

}  // namespace moorage::pool
