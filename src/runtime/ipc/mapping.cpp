#include "runtime/ipc/mapping.hpp"

#include "driver/gpu/allocations.hpp"
#include "driver/gpu/fences.hpp"

namespace moorage::peers {
namespace {

void require_room(bool had_room) {
  if (had_room) return;
  throw CudaError{CUDA_ERROR_OUT_OF_MEMORY,
                  "no memory is left to map a shared block; free some first"};
}

}  // namespace

Mapping::Mapping(const Ticket& ticket, const Lease* lease, int ordinal)
    : ticket_{ticket}, device_{ordinal} {
  const gpu::Device::Scope scope{device_};
  if (is_plain()) {
    base_ = gpu::import_allocation(ticket_.legacy);
    return;
  }
  try {
    map_pages(*lease);
  } catch (...) {
    unmap();
    throw;
  }
}

void Mapping::map_pages(const Lease& lease) {
  base_ = gpu::reserve_addresses(ticket_.bytes, Note::kPageUnit).value_or(0);
  require_room(base_ != 0);
  for (std::uint64_t next = base_, batch = 0; next < end(); ++batch) {
    const Delivery delivery = lease.fetch(batch);
    for (std::size_t at = 0; at < delivery.pages.size(); ++at) {
      const std::uint64_t bytes = delivery.note.page_bytes[at];
      if (bytes > end() - next) throw Error{"the ticket does not fit its pages; pass it unchanged"};
      require_room(gpu::map_imported_page(next, bytes, delivery.pages[at]));
      page_bytes_.push_back(bytes);
      next += bytes;
    }
  }
  const int ordinal = device_.ordinal();
  require_room(gpu::grant_access(base_, ticket_.bytes, {&ordinal, 1}));
}

void Mapping::unmap() noexcept {
  if (base_ == 0) return;
  gpu::if_possible([this] {
    const gpu::Device::Scope scope{device_};
    if (is_plain()) {
      gpu::close_allocation(base_);
      return;
    }
    std::uint64_t next = base_;
    for (const std::uint64_t bytes : page_bytes_) {
      gpu::unmap_page(std::exchange(next, next + bytes), bytes);
    }
    gpu::free_addresses(base_, ticket_.bytes);
  });
}

bool Mapping::wait() const {
  const auto scope = device_.enter();
  gpu::Fences fences{device_};
  const Epoch now = gpu::Fences::now();
  fences.finish(now);
  return fences.finished() >= now;
}

}  // namespace moorage::peers
