#include "pool/imports.hpp"

#include <fmt/core.h>

#include <cerrno>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "base/descriptor.hpp"
#include "pool/device.hpp"
#include "pool/process_state.hpp"
#include "pool/ticket.hpp"

namespace moorage::pool {
namespace {

[[noreturn]] void block_is_gone() {
  throw Error{
      "cannot reach the shared block: the process that sent it must keep running, keep the block "
      "alive, and belong to the same user and network namespace"};
}

template <typename Call>
ssize_t despite_signals(Call call) {
  for (;;) {
    const ssize_t result = call();
    if (result >= 0 || errno != EINTR) return result;
  }
}

Descriptor ask_for_pages(const Ticket& ticket) {
  Descriptor server{socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)};
  if (!server) throw_errno("opening a socket to receive GPU memory");
  setsockopt(server.get(), SOL_SOCKET, SO_RCVTIMEO, &kPeerTimeout, sizeof kPeerTimeout);
  const sockaddr_un address = address_of(ticket.server);
  const auto reach = [&] {
    return connect(server.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address);
  };
  if (despite_signals(reach) != 0 || !peer_is_this_user(server.get()) ||
      send(server.get(), ticket.token.data(), ticket.token.size(), MSG_NOSIGNAL) < 0) {
    block_is_gone();
  }
  return server;
}

std::vector<Descriptor> receive_pages(int server) {
  DescriptorMessage message;
  if (despite_signals([&] { return recvmsg(server, &message.header, MSG_CMSG_CLOEXEC); }) != 1) {
    block_is_gone();
  }
  std::vector<Descriptor> pages;
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  for (std::size_t at = 0; rights != nullptr && CMSG_LEN(at) < rights->cmsg_len;
       at += sizeof(int)) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(rights) + at, sizeof fd);
    pages.emplace_back(fd);
  }
  if (pages.empty() || (message.header.msg_flags & MSG_CTRUNC) != 0) {
    throw Error{"too many open files to receive GPU memory; raise `ulimit -n`"};
  }
  send(server, &message.byte, 1, MSG_NOSIGNAL);
  return pages;
}

/// Another process's pages, mapped here.
class Import {
 public:
  Import(const Ticket& ticket, int ordinal) : ticket_{ticket}, device_{ordinal} {}
  Import(const Import&) = delete;
  Import& operator=(const Import&) = delete;

  ~Import() {
    if (base_ == 0 || cuda().cuCtxPushCurrent(device_.context()) != CUDA_SUCCESS) return;
    if (ticket_.pages == 0) {
      cuda().cuIpcCloseMemHandle(base_);
    } else {
      for (std::uint64_t at = 0; at < mapped_; at += page_bytes()) {
        cuda().cuMemUnmap(base_ + at, page_bytes());
      }
      cuda().cuMemAddressFree(base_, ticket_.bytes);
    }
    CUcontext popped = nullptr;
    cuda().cuCtxPopCurrent(&popped);
  }

  std::uint64_t open() {
    const Device::Scope scope{device_};
    if (ticket_.pages == 0) {
      cuda().check(
          cuda().cuIpcOpenMemHandle(&base_, ticket_.legacy, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS),
          "opening a shared block");
    } else {
      map_pages();
    }
    return base_ + ticket_.offset;
  }

  void wait() const {
    const Device::Scope scope{device_};
    cuda().check(cuda().cuCtxSynchronize(), "waiting for the GPU");
  }

 private:
  [[nodiscard]] std::uint64_t page_bytes() const { return ticket_.bytes / ticket_.pages; }

  void map_pages() {
    const Cuda& driver = cuda();
    const Descriptor server = ask_for_pages(ticket_);
    driver.check(driver.cuMemAddressReserve(&base_, ticket_.bytes, page_bytes(), 0, 0),
                 "reserving addresses for a shared block");
    while (mapped_ < ticket_.bytes) {
      for (const Descriptor& page : receive_pages(server.get())) {
        CUmemGenericAllocationHandle handle = 0;
        driver.check(driver.cuMemImportFromShareableHandle(
                         &handle, reinterpret_cast<void*>(std::intptr_t{page.get()}),
                         CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
                     "importing a shared page");
        const CUresult result = driver.cuMemMap(base_ + mapped_, page_bytes(), 0, handle, 0);
        driver.cuMemRelease(handle);  // The mapping keeps the page.
        driver.check(result, "mapping a shared page");
        mapped_ += page_bytes();
      }
    }
    const CUmemAccessDesc access{device_.location(), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    driver.check(driver.cuMemSetAccess(base_, ticket_.bytes, &access, 1),
                 "giving the GPU access to a shared block");
  }

  Ticket ticket_;
  Device device_;
  CUdeviceptr base_ = 0;
  std::uint64_t mapped_ = 0;  ///< Bytes.
};

struct Imports {
  std::mutex mutex;
  /// The driver gives one address to a plain allocation that is opened twice.
  std::multimap<std::uint64_t, std::unique_ptr<Import>> by_address;
};

Imports& imports() {
  static auto* const instance = new Imports;  // The driver may be gone by the time of exit.
  return *instance;
}

}  // namespace

std::uint64_t import_block(const moorage_ticket& bytes, int device) {
  Ticket ticket;
  std::memcpy(static_cast<void*>(&ticket), bytes.bytes, sizeof ticket);
  if (ticket.magic != Ticket::kMagic || ticket.offset >= ticket.bytes) {
    throw RequestError{"this is not a ticket from moorage_export"};
  }
  auto import = std::make_unique<Import>(ticket, device);
  watch_process_state();
  const std::uint64_t address = import->open();
  const std::lock_guard lock{imports().mutex};
  imports().by_address.emplace(address, std::move(import));
  return address;
}

void close_import(std::uint64_t address) {
  std::unique_lock lock{imports().mutex};
  const auto entry = imports().by_address.extract(address);
  lock.unlock();
  if (!entry) throw RequestError{fmt::format("{:#x} did not come from moorage_import", address)};
  entry.mapped()->wait();
}

}  // namespace moorage::pool
