#include "runtime/ipc/mapping.hpp"

#include "base/socket.hpp"
#include "driver/gpu/allocations.hpp"
#include "driver/gpu/fences.hpp"

namespace moorage::peers {
namespace {

/// If the request cannot be sent, the reply says that the exporter hung up.
Descriptor ask(const Ticket& ticket, bool has_pages) {
  Descriptor server = connect_to(ticket.server);
  send_message(server.get(), encode(Request{ticket.token, has_pages}));
  return server;
}

void require_room(bool had_room) {
  if (had_room) return;
  throw CudaError{CUDA_ERROR_OUT_OF_MEMORY,
                  "no memory is left to map a shared block; free some first"};
}

}  // namespace

Mapping::Mapping(const Ticket& ticket, int ordinal) : ticket_{ticket}, device_{ordinal} {
  const gpu::Device::Scope scope{device_};
  if (is_plain()) {
    base_ = gpu::import_allocation(ticket_.legacy);
    return;
  }
  try {
    map_pages();
  } catch (...) {
    unmap();
    throw;
  }
}

void Mapping::map_pages() {
  const std::uint64_t page_bytes = ticket_.page_bytes();
  const Descriptor server = ask(ticket_, false);
  base_ = gpu::reserve_addresses(ticket_.bytes, page_bytes).value_or(0);
  require_room(base_ != 0);
  while (mapped_pages_ < ticket_.pages) {
    const Message reply = receive_message(server.get());
    check_reply(reply.bytes, reply.descriptors.size(), ticket_.pages - mapped_pages_);
    send_message(server.get(), reply.bytes);
    for (const Descriptor& page : reply.descriptors) {
      require_room(gpu::map_imported_page(base_ + mapped_pages_ * page_bytes, page_bytes, page));
      ++mapped_pages_;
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
    for (std::uint32_t page = 0; page < mapped_pages_; ++page) {
      gpu::unmap_page(base_ + page * ticket_.page_bytes(), ticket_.page_bytes());
    }
    gpu::free_addresses(base_, ticket_.bytes);
  });
}

bool Mapping::wait() const {
  device_.prepare();
  const gpu::Device::Scope scope{device_};
  gpu::Fences fences{device_};
  const gpu::Epoch now = gpu::Fences::now();
  fences.finish(now);
  return fences.finished() >= now;
}

void confirm(const Ticket& ticket) {
  const Message reply = receive_message(ask(ticket, true).get());
  check_reply(reply.bytes, reply.descriptors.size(), 0);
}

}  // namespace moorage::peers
