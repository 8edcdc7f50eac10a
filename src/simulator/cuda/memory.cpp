// Plain, managed and pinned allocations, and their sharing between processes.

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>

#include <cstring>

#include "base/bytes.hpp"
#include "simulator/cuda/driver.hpp"

namespace moorage::simulated {

std::shared_ptr<Pages> Driver::device_pages(CUdevice ordinal, std::uint64_t bytes) {
  Device& owner = device(ordinal);
  // The real driver packs small allocations together, and gives the others whole pages.
  const std::uint64_t charge = round_up(bytes, bytes > 1_MiB ? kGranularity : 512);
  require(charge >= bytes && charge <= owner.model.memory_bytes, CUDA_ERROR_OUT_OF_MEMORY);
  auto pages = std::make_shared<Pages>(Label{.bytes = bytes, .device = owner.model.uuid});
  owner.claim(charge);
  owner.allocated_bytes += charge;
  pages->refund = [&owner, charge] {
    owner.allocated_bytes -= charge;
    owner.declare();
  };
  pages->device = ordinal;
  return pages;
}

std::shared_ptr<Pages> Driver::host_pages(std::uint64_t bytes) {
  require(host_refusal == CUDA_SUCCESS, host_refusal);
  require(bytes <= excess(host_capacity, host_bytes), CUDA_ERROR_OUT_OF_MEMORY);
  auto pages = std::make_shared<Pages>(Label{.bytes = bytes, .on_host = true});
  host_bytes += bytes;
  pages->refund = [this, bytes] { host_bytes -= bytes; };
  return pages;
}

int Driver::share(Pages& pages) {
  if (pages.storage.file() < 0) {
    pages.storage.separate();
    for (const auto& [address, mapping] : mappings) {
      if (mapping.pages.get() == &pages) pages.storage.map(address, mapping.accessible());
    }
  }
  return pages.storage.file();
}

std::map<std::uint64_t, Mapping>::iterator Driver::mapping_at(std::uint64_t address) {
  auto found = mappings.upper_bound(address);
  if (found == mappings.begin()) return mappings.end();
  --found;
  return address - found->first < found->second.bytes ? found : mappings.end();
}

bool Driver::is_mapped(Range range) {
  for (std::uint64_t address = range.address; address < range.end();) {
    const auto found = mapping_at(address);
    if (found == mappings.end() || !found->second.accessible()) return false;
    address = found->first + found->second.bytes;
  }
  return true;
}

std::uint64_t Driver::place(std::shared_ptr<Pages> pages, Mapping::Kind kind) {
  Context& owner = current_context().owner();
  const std::uint64_t bytes = pages->storage.label().bytes;
  const std::uint64_t address =
      reserve_addresses(bytes, bytes > 1_MiB ? kGranularity : host_page_bytes());
  try {
    pages->storage.map(address, true);
  } catch (const Refusal&) {
    free_addresses(address, bytes);
    throw;
  }
  mappings[address] = {
      .kind = kind, .bytes = bytes, .pages = std::move(pages), .context = &owner, .id = ++last_id};
  return address;
}

void Driver::remove(std::uint64_t address) {
  if (const auto removed = mappings.extract(address)) {
    free_addresses(address, removed.mapped().bytes);
  }
}

void Driver::require_idle(Range range) {
  if (const Stream* user = timeline.user_of(range, false)) {
    violate(CUDA_ERROR_ILLEGAL_ADDRESS,
            fmt::format("work queued on stream {} still uses the {} at {:#x}", user->id,
                        format_bytes(range.bytes), range.address));
  }
}

namespace {

/// The contents of a CUipcMemHandle.
struct IpcTicket {
  pid_t process;
  int fd;
  ino_t file;
};

std::uint64_t allocate_plain(Driver& state, std::uint64_t bytes) {
  const CUdevice device = state.current_context().device;
  require(bytes > 0);
  return state.place(state.device_pages(device, bytes), Mapping::Kind::plain);
}

/// The allocation that starts at `address`.
const Mapping& find_allocation(Driver& state, std::uint64_t address) {
  const auto found = state.mappings.find(address);
  require(found != state.mappings.end() && (found->second.kind == Mapping::Kind::plain ||
                                            found->second.kind == Mapping::Kind::managed));
  return found->second;
}

void leave_mempool(Driver& state, std::uint64_t address) {
  Mapping& mapping = state.mappings.at(address);
  if (const auto mempool = std::exchange(mapping.mempool, nullptr)) mempool->used -= mapping.bytes;
}

ino_t inode_of(int fd) {
  struct stat file{};
  return fstat(fd, &file) == 0 ? file.st_ino : 0;
}

}  // namespace
}  // namespace moorage::simulated

using namespace moorage::simulated;

CUresult cuMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  return entry(__func__, [&](Driver& state) {
    const Device& device = state.device(state.current_context().device);
    if (free_bytes != nullptr) *free_bytes = device.free_bytes();
    if (total_bytes != nullptr) *total_bytes = device.model.memory_bytes;
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return entry(__func__, [&](Driver& state) {
    require(address != nullptr);
    state.check_capture_modes();
    *address = allocate_plain(state, bytes);
  });
}

CUresult cuMemAllocPitch(CUdeviceptr* address, size_t* pitch, size_t width, size_t height,
                         unsigned element_bytes) {
  return entry(__func__, [&](Driver& state) {
    require(address != nullptr &&
            (element_bytes == 4 || element_bytes == 8 || element_bytes == 16));
    state.check_capture_modes();
    out(pitch) = moorage::round_up(width, 512);
    std::uint64_t bytes = 0;
    require(!__builtin_mul_overflow(*pitch, height, &bytes), CUDA_ERROR_OUT_OF_MEMORY);
    *address = allocate_plain(state, bytes);
  });
}

CUresult cuMemAllocManaged(CUdeviceptr* address, size_t bytes, unsigned flags) {
  return entry(__func__, [&](Driver& state) {
    (void)state.current_context();
    require(address != nullptr && bytes > 0 &&
            (flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST));
    state.check_capture_modes();
    // Managed memory can be oversubscribed, so it counts against no device.
    *address = state.place(std::make_shared<Pages>(Label{.bytes = bytes}), Mapping::Kind::managed);
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return entry(__func__, [&](Driver& state) {
    if (address == 0) return;
    if (!this_thread().contexts.empty()) (void)state.current_context();
    state.check_capture_modes();
    if (const Context* owner = find_allocation(state, address).context) state.drain(*owner);
    leave_mempool(state, address);
    // Looked up again: the lock was let go while the context drained.
    state.require_idle({address, find_allocation(state, address).bytes});
    state.remove(address);
  });
}

CUresult cuMemAllocHost(void** address, size_t bytes) {
  return entry(__func__, [&](Driver& state) {
    require(address != nullptr && bytes > 0);
    state.check_capture_modes();
    const Label label{.bytes = bytes, .on_host = true};
    *address = as_pointer(state.place(std::make_shared<Pages>(label), Mapping::Kind::host));
  });
}

CUresult cuMemFreeHost(void* pointer) {
  return entry(__func__, [&](Driver& state) {
    const auto found = state.mappings.find(reinterpret_cast<std::uint64_t>(pointer));
    require(found != state.mappings.end() && found->second.kind == Mapping::Kind::host);
    state.check_capture_modes();
    state.require_idle({found->first, found->second.bytes});
    state.remove(found->first);
  });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) {
  return entry(__func__, [&](Driver& state) {
    const auto stream = state.find_stream(handle);
    if (address == 0) return;
    const Range range{address, find_allocation(state, address).bytes};
    require(!stream->capture);
    leave_mempool(state, address);
    state.enqueue(*stream,
                  {.touches = {range}, .action = [&state, address] { state.remove(address); }});
  });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  return entry(__func__, [&](Driver& state) {
    (void)state.current_context();
    const auto found = state.mapping_at(address);
    require(found != state.mappings.end() && found->second.kind == Mapping::Kind::plain &&
            !found->second.mempool);
    out(handle) = {};
    const int fd = state.share(*found->second.pages);
    const IpcTicket ticket{getpid(), fd, inode_of(fd)};
    std::memcpy(handle->reserved, &ticket, sizeof ticket);
  });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned flags) {
  return entry(__func__, [&](Driver& state) {
    const Context& context = state.current_context();
    IpcTicket ticket{};
    std::memcpy(&ticket, handle.reserved, sizeof ticket);
    require(address != nullptr && (flags & ~unsigned{CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS}) == 0);
    require(ticket.process != getpid(), CUDA_ERROR_INVALID_CONTEXT);
    for (auto& [start, mapping] : state.mappings) {
      if (mapping.kind != Mapping::Kind::imported || mapping.context != &context) continue;
      if (inode_of(mapping.pages->storage.file()) != ticket.file) continue;
      ++mapping.opens;
      *address = start;
      return;
    }
    const std::string path = fmt::format("/proc/{}/fd/{}", ticket.process, ticket.fd);
    const moorage::Descriptor file{open(path.c_str(), O_RDWR | O_CLOEXEC)};
    require(file && inode_of(file.get()) == ticket.file);
    *address = state.place(std::make_shared<Pages>(file.get()), Mapping::Kind::imported);
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  return entry(__func__, [&](Driver& state) {
    (void)state.current_context();
    const auto found = state.mappings.find(address);
    require(found != state.mappings.end() && found->second.kind == Mapping::Kind::imported);
    if (found->second.opens > 1) {
      --found->second.opens;
      return;
    }
    state.require_idle({address, found->second.bytes});
    state.remove(address);
  });
}
