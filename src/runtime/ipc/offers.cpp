#include "runtime/ipc/offers.hpp"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <thread>

#include "base/quiet_thread.hpp"
#include "base/socket.hpp"

namespace moorage::peers {
namespace {

constinit std::atomic<Offers*> running_offers{nullptr};

Secret new_secret() {
  Secret secret;
  if (getentropy(secret.data(), secret.size()) != 0) throw_errno("making a token for sharing");
  return secret;
}

Descriptor any_descriptor() { return Descriptor{open("/", O_PATH | O_CLOEXEC)}; }

/// The driver's result does not say. It may need a second descriptor while it works.
bool lacks_descriptors() {
  const Descriptor first = any_descriptor();
  return !first || !any_descriptor();
}

/// Gives a descriptor a number that the program will not miss, or closes it. A number above the
/// soft limit stays usable, and counts against nothing.
Descriptor out_of_the_way(Descriptor page) {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return {};
  if (static_cast<rlim_t>(page.get()) < limit.rlim_cur / 4) return page;
  const rlimit raised{limit.rlim_max, limit.rlim_max};
  if (setrlimit(RLIMIT_NOFILE, &raised) != 0) return {};
  Descriptor moved{fcntl(page.get(), F_DUPFD_CLOEXEC, static_cast<int>(limit.rlim_cur))};
  setrlimit(RLIMIT_NOFILE, &limit);
  return moved;
}

bool send_reply(int peer, Reply reply, std::span<const int> descriptors = {}) {
  const auto byte = static_cast<char>(reply);
  return send_message(peer, {&byte, 1}, descriptors);
}

}  // namespace

Offers& Offers::get() {
  static auto* const instance = new Offers;
  return *instance;
}

Offers* Offers::find() { return running_offers; }

Offers::Offers() : name_{new_secret()}, listener_{listen_as(name_)}, spare_{any_descriptor()} {
  start_quiet_thread([this] { serve(); });
  running_offers = this;
  // Only the thread that forks knows whether it took the lock.
  static constinit thread_local Offers* locked = nullptr;
  pthread_atfork(
      [] {
        locked = find();
        if (locked != nullptr) locked->mutex_.lock();
      },
      [] {
        if (locked != nullptr) locked->mutex_.unlock();
      },
      [] {
        if (locked != nullptr) locked->leave_to_parent();
      });
}

/// In a forked child, which has no thread to serve. Its socket would keep importers waiting after
/// the parent's end, and its descriptors would keep freed pages on the GPU.
void Offers::leave_to_parent() {
  running_offers = nullptr;
  listener_.reset();
  spare_.reset();
  for (auto& [bounds, run] : runs_) run.kept.clear();
  mutex_.unlock();
}

Ticket Offers::add(pool::PinId pin, const pool::Region& region, pool::BlockPages pages) {
  const Secret token = new_secret();
  const std::lock_guard lock{mutex_};
  const std::pair bounds{pages.extent.start, pages.extent.end};
  auto run = runs_.find(bounds);
  if (run == runs_.end()) {
    const Ticket ticket{.pages = static_cast<std::uint32_t>(pages.handles.size()),
                        .bytes = pages.extent.size(),
                        .server = name_,
                        .token = new_secret(),
                        .run = ++last_run_};
    run = runs_.emplace(bounds, Run{region.pool, ticket, std::move(pages.handles)}).first;
    by_token_[ticket.token] = &run->second;
  }
  const auto [grant, is_new] = grants_.try_emplace(pin, Grant{run, token});
  if (is_new) {
    ++run->second.pins;
    by_token_[token] = &run->second;
  }
  Ticket ticket = run->second.ticket;
  ticket.offset = region.extent.start - pages.extent.start;
  ticket.token = grant->second.token;
  return ticket;
}

moorage_pages Offers::pages_of(pool::PinId pin) {
  const std::lock_guard lock{mutex_};
  Run& run = grants_.at(pin).run->second;
  // Only the first asks, so that all get the same answer.
  if (!std::exchange(run.was_asked_to_keep, true)) keep_descriptors(run);
  return {.ticket = encode(run.ticket),
          .count = run.ticket.pages,
          .page_bytes = run.ticket.page_bytes(),
          .descriptors = run.numbers.empty() ? nullptr : run.numbers.data()};
}

/// All of them or none.
void Offers::keep_descriptors(Run& run) {
  gpu::if_possible([&] {
    const gpu::Device::Scope scope{run.owner->device()};
    std::vector<Descriptor> kept;
    for (const gpu::PageHandle handle : run.handles) {
      if (!kept.emplace_back(out_of_the_way(gpu::export_page(handle)))) return;
    }
    run.kept = std::move(kept);
    for (const Descriptor& page : run.kept) run.numbers.push_back(page.get());
  });
}

void Offers::drop(const Grant& grant) {
  by_token_.erase(grant.token);
  if (--grant.run->second.pins > 0) return;
  by_token_.erase(grant.run->second.ticket.token);
  runs_.erase(grant.run);
}

void Offers::forget(pool::PinId pin) {
  const std::lock_guard lock{mutex_};
  if (const auto grant = grants_.extract(pin)) drop(grant.mapped());
}

void Offers::forget_all_of(const pool::Pool& owner) {
  const std::lock_guard lock{mutex_};
  std::erase_if(grants_, [&](const auto& entry) {
    const bool is_its = entry.second.run->second.owner == &owner;
    if (is_its) drop(entry.second);
    return is_its;
  });
}

void Offers::serve() {
  const auto replace_spare = [this](Descriptor (*by)()) {
    const std::lock_guard lock{mutex_};
    spare_.reset();
    spare_ = by();
  };
  for (;;) {
    pollfd waiting{.fd = listener_.get(), .events = POLLIN};
    if (poll(&waiting, 1, -1) < 0) continue;
    replace_spare([] { return Descriptor{}; });
    if (const Descriptor peer{accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)}) {
      // On any fault it just hangs up, and the importer reports that.
      gpu::if_possible([&] { answer(peer.get()); });
      shutdown(peer.get(), SHUT_RDWR);  // A child that was forked meanwhile has it too.
    } else if (errno == EBADF || errno == EINVAL || errno == ENOTSOCK) {
      return;  // The program closed our descriptor.
    } else {
      std::this_thread::sleep_for(std::chrono::milliseconds{10});
    }
    replace_spare(any_descriptor);
  }
}

void Offers::answer(int peer) {
  if (!admit(peer)) return;
  const std::optional<Request> request = decode_request(receive_message(peer).bytes);
  // The acknowledgement keeps few descriptors in flight: they count against the open-file limit.
  for (std::size_t next_page = 0; request && send_pages(peer, *request, next_page);) {
    if (receive_message(peer).bytes.empty()) return;
  }
}

bool Offers::send_pages(int peer, const Request& request, std::size_t& next_page) {
  const std::lock_guard lock{mutex_};
  const auto found = by_token_.find(request.token);
  if (found == by_token_.end() || !is_serving_) return false;
  const Run& run = *found->second;
  if (request.has_pages) {
    send_reply(peer, Reply::still_good);
    return false;
  }
  const std::size_t count = std::min(run.handles.size() - next_page, kDescriptorsPerMessage);
  if (count == 0) return false;

  std::vector<Descriptor> opened;
  std::vector<int> pages;
  // Short of descriptors, it sends as many as it could open.
  gpu::if_possible([&] {
    const gpu::Device::Scope scope{run.owner->device()};
    for (std::size_t at = next_page; at < next_page + count; ++at) {
      pages.push_back(run.kept.empty()
                          ? opened.emplace_back(gpu::export_page(run.handles[at])).get()
                          : run.kept[at].get());
    }
  });
  next_page += pages.size();
  // The socket's queue is empty, so this does not wait.
  if (!pages.empty() && send_reply(peer, Reply::pages, pages)) return true;
  const bool is_short = pages.empty() ? lacks_descriptors() : errno == ETOOMANYREFS;
  send_reply(peer, is_short ? Reply::out_of_descriptors : Reply::driver_refused);
  return false;
}

}  // namespace moorage::peers
