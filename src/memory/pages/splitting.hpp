#pragma once

#include "driver/gpu/copy_stream.hpp"
#include "memory/pages/space.hpp"

namespace moorage::pages {

/// Replaces a page's memory with new parts in `to` that have the data of `runs`. The page is in
/// flight, and no work is queued. If it fails, nothing has changed.
[[nodiscard]] bool rebuild(Space& space, PageId page, const std::vector<Extent>& runs, Store to,
                           gpu::CopyStream& stream);

}  // namespace moorage::pages
