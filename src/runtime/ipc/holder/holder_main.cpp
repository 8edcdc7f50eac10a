// The holder, which a process starts at its first export. See runtime/ipc/notes.hpp.
#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <list>
#include <set>

#include "base/error.hpp"
#include "runtime/ipc/holder/shelves.hpp"

namespace moorage::peers {
namespace {

using Kind = Note::Kind;
using Clock = std::chrono::steady_clock;

/// A dying importer's socket closes while its kernels may still run, so its blocks stay open until
/// the process has gone. One that lives on after this long has called exec.
constexpr std::chrono::seconds kTimeToDie{3};
constexpr int kMillisecondsBetweenLooks = 100;

/// Becomes readable when the process at a socket's other end has ended. None before Linux 5.3.
Descriptor watch_peer(int socket) {
  ucred other{};
  socklen_t size = sizeof other;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &other, &size) != 0) return {};
  return Descriptor{static_cast<int>(syscall(SYS_pidfd_open, other.pid, 0))};
}

class Holder {
 public:
  /// Returns when the exporter has ended.
  void serve() {
    send_note(kExporterDescriptor, {Kind::done, static_cast<std::uint64_t>(getpid()), {name_}});
    for (;;) {
      std::vector<pollfd> watched = descriptors_to_watch();
      const bool is_any_dying =
          std::ranges::any_of(importers_, [](const Importer& one) { return !one.socket; });
      if (poll(watched.data(), watched.size(), is_any_dying ? kMillisecondsBetweenLooks : -1) < 0) {
        continue;
      }
      if ((watched[0].revents & ~POLLIN) != 0 || watched[1].revents != 0) return;
      // Importers come first, so that the exporter hears of all that happened before it asked.
      auto events = watched.begin() + kFirstImporter;
      for (auto one = importers_.begin(); one != importers_.end(); events += 2) {
        if (events[0].revents != 0) answer_all(*one);
        one = has_left(*one, events[1].revents != 0) ? remove(one) : std::next(one);
      }
      if (watched[0].revents != 0 && !answer_exporter()) return;
      if (watched[2].revents != 0) accept_from(listeners_.nearby);
      if (watched[3].revents != 0) accept_from(listeners_.across_networks);
    }
  }

 private:
  static constexpr std::ptrdiff_t kFirstImporter = 4;

  struct Run {
    std::vector<Shelves::BatchId> batches;
    std::size_t offers = 0;
  };
  struct Offer {
    std::uint64_t run = 0;
    std::size_t opens = 0;
    bool is_withdrawn = false;
  };
  struct Importer {
    Descriptor socket;  ///< None once it has hung up.
    Descriptor process;
    std::multiset<Secret> opened;
    Clock::time_point hung_up;
  };
  using Importers = std::list<Importer>;

  [[nodiscard]] std::vector<pollfd> descriptors_to_watch() const {
    std::vector<pollfd> watched;
    for (const int fd : {kExporterDescriptor, exporter_.get(), listeners_.nearby.get(),
                         listeners_.across_networks.get()}) {
      watched.push_back({fd, POLLIN, 0});
    }
    for (const Importer& one : importers_) {
      for (const int fd : {one.socket.get(), one.process.get()}) watched.push_back({fd, POLLIN, 0});
    }
    return watched;
  }

  // ---- The exporter

  /// False if it has gone.
  bool answer_exporter() {
    Note reply{Kind::out_of_descriptors};
    try {
      std::optional<Delivery> request = receive_note(kExporterDescriptor);
      if (!request) return false;
      reply = reply_to_exporter(*std::move(request));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the reply says why.
    }
    return send_note(kExporterDescriptor, reply);
  }

  Note reply_to_exporter(Delivery request) {
    const std::uint64_t run = request.note.number;
    if (request.note.kind == Kind::pages) {
      const std::optional<Shelves::BatchId> batch = shelves_.put(std::move(request));
      if (!batch) return {Kind::out_of_descriptors};
      runs_[unoffered_ = run].batches.push_back(*batch);
      return {Kind::done};
    }
    if (request.note.kind == Kind::offer) {  // The run of a plain allocation has no pages.
      if (offers_.try_emplace(request.note.tokens.front(), Offer{run}).second) ++runs_[run].offers;
      return {Kind::done};
    }
    return request.note.kind == Kind::review ? review(request.note.tokens) : Note{Kind::unknown};
  }

  Note review(const std::vector<Secret>& withdrawn) {
    drop_if_unoffered(unoffered_);
    for (const Secret& token : withdrawn) {
      const auto offer = offers_.find(token);
      if (offer == offers_.end()) continue;
      offer->second.is_withdrawn = true;
      end_if_unused(token);
    }
    Note reply{Kind::done};
    for (; !ended_.empty() && reply.tokens.size() < Note::kMostTokens; ended_.pop_back()) {
      reply.tokens.push_back(ended_.back());
    }
    return reply;
  }

  void end_if_unused(const Secret& token) {
    const Offer offer = offers_.at(token);
    if (!offer.is_withdrawn || offer.opens > 0) return;
    ended_.push_back(token);
    offers_.erase(token);
    --runs_.at(offer.run).offers;
    drop_if_unoffered(offer.run);
  }

  void drop_if_unoffered(std::uint64_t number) {
    const auto run = runs_.find(number);
    if (run == runs_.end() || run->second.offers > 0) return;
    for (const Shelves::BatchId batch : run->second.batches) shelves_.drop(batch);
    runs_.erase(run);
  }

  // ---- Importers

  void accept_from(const Descriptor& listener) {
    Descriptor peer{accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK)};
    if (!peer && errno == EMFILE) poll(nullptr, 0, kMillisecondsBetweenLooks);
    if (!peer || !admit(peer.get())) return;
    Descriptor process = watch_peer(peer.get());
    importers_.push_back({std::move(peer), std::move(process)});
  }

  void answer_all(Importer& importer) {
    while (is_readable(importer.socket.get(), {})) {
      if (answer(importer)) continue;
      importer.socket.reset();
      importer.hung_up = Clock::now();
      return;
    }
  }

  /// False if it has hung up, or breaks the rules.
  bool answer(Importer& importer) try {
    const int socket = importer.socket.get();
    const std::optional<Delivery> request = receive_note(socket);
    if (!request || request->note.tokens.size() != 1) return false;
    const Secret& token = request->note.tokens.front();
    const auto offer = offers_.find(token);
    const auto opened = importer.opened.find(token);
    const bool is_open = opened != importer.opened.end();

    if (request->note.kind == Kind::open) {
      if (!is_open && (offer == offers_.end() || offer->second.is_withdrawn)) {
        return send_note(socket, {Kind::unknown});
      }
      ++offer->second.opens;
      importer.opened.insert(token);
      return send_note(socket, {Kind::done});
    }
    if (!is_open) return false;
    if (request->note.kind == Kind::close) {
      importer.opened.erase(opened);
      close(token);
      return true;
    }
    const std::vector<Shelves::BatchId>& batches = runs_.at(offer->second.run).batches;
    if (request->note.kind != Kind::fetch || request->note.number >= batches.size()) {
      return send_note(socket, {Kind::unknown});
    }
    return shelves_.send(batches[request->note.number], socket) ||
           send_note(socket, {Kind::out_of_descriptors});
  } catch (const Error&) {
    return false;
  }

  void close(const Secret& token) {
    --offers_.at(token).opens;
    end_if_unused(token);
  }

  [[nodiscard]] static bool has_left(const Importer& importer, bool has_ended) {
    return has_ended || (!importer.socket && (importer.opened.empty() || !importer.process ||
                                              Clock::now() - importer.hung_up > kTimeToDie));
  }

  Importers::iterator remove(Importers::iterator importer) {
    for (const Secret& token : importer->opened) close(token);
    return importers_.erase(importer);
  }

  const Secret name_ = new_secret();
  const Listeners listeners_ = listen_as(name_);
  const Descriptor exporter_ = watch_peer(kExporterDescriptor);
  Shelves shelves_;
  std::map<std::uint64_t, Run> runs_;
  std::uint64_t unoffered_ = 0;  ///< The run that came last, whose export may have failed half way.
  std::map<Secret, Offer> offers_;
  std::vector<Secret> ended_;  ///< Withdrawn and closed, which the exporter has yet to hear.
  Importers importers_;
};

}  // namespace
}  // namespace moorage::peers

int main() try {
  int type = 0;
  socklen_t size = sizeof type;
  if (getsockopt(moorage::peers::kExporterDescriptor, SOL_SOCKET, SO_TYPE, &type, &size) != 0) {
    throw moorage::Error{"the holder is started by a process that shares GPU memory, not by hand"};
  }
  // Out of reach of the terminal, and of a signal that stops the exporter's group.
  setsid();
  if (chdir("/") != 0) moorage::throw_errno("leaving the exporter's folder");
  moorage::peers::Holder{}.serve();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "moorage: %s\n", error.what());
  return 1;
}
