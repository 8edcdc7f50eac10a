#include "runtime/ipc/holder/shelves.hpp"

#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "base/close_from.hpp"

namespace moorage::peers {
namespace {

/// A shelf's standard streams and its socket.
constexpr std::size_t kShelfOwnDescriptors = 3;

[[noreturn]] void be_shelf(int socket) try {
  dup2(socket, STDIN_FILENO);
  close_from(kShelfOwnDescriptors);
  std::map<Shelves::BatchId, Delivery> batches;
  while (std::optional<Delivery> request = receive_note(STDIN_FILENO)) {
    const Shelves::BatchId id = request->note.number;
    if (request->note.kind == Note::Kind::pages) {
      batches[id] = *std::move(request);
      send_note(STDIN_FILENO, {Note::Kind::done});
    } else if (request->note.kind == Note::Kind::close) {
      batches.erase(id);
    } else if (!send_note(STDIN_FILENO, batches.at(id).note, batches.at(id).pages)) {
      send_note(STDIN_FILENO, {Note::Kind::out_of_descriptors});
    }
  }
  _exit(0);
} catch (const std::exception&) {
  _exit(1);
}

}  // namespace

Shelves::Shelves() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlimit raised{limit.rlim_max, limit.rlim_max};
  limit_ = setrlimit(RLIMIT_NOFILE, &raised) == 0 ? limit.rlim_max : limit.rlim_cur;
}

std::optional<Shelves::BatchId> Shelves::put(Delivery batch) {
  const BatchId id = batch.note.number = ++last_id_;
  const std::size_t count = batch.pages.size();
  // The rest is for importers, shelves and the batch that is passing through.
  if (own_descriptors_ + count <= limit_ / 4) {
    own_descriptors_ += count;
    own_[id] = std::move(batch);
    return id;
  }
  const auto has_room = [&](const Shelf& shelf) {
    return kShelfOwnDescriptors + shelf.descriptors + count <= limit_;
  };
  const auto at =
      static_cast<std::size_t>(std::ranges::find_if(shelves_, has_room) - shelves_.begin());
  if (at == shelves_.size() && !add_shelf()) return std::nullopt;
  Shelf& shelf = shelves_[at];
  if (!send_note(shelf.socket.get(), batch.note, batch.pages) ||
      !receive_note(shelf.socket.get())) {
    return std::nullopt;
  }
  shelf.descriptors += count;
  shelved_[id] = {at, count};
  return id;
}

bool Shelves::add_shelf() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()) != 0) return false;
  Descriptor ours{ends[0]};
  const Descriptor theirs{ends[1]};
  const pid_t child = fork();
  if (child == 0) be_shelf(theirs.get());
  if (child > 0) shelves_.push_back({std::move(ours)});
  return child > 0;
}

bool Shelves::send(BatchId id, int socket) try {
  if (const auto own = own_.find(id); own != own_.end()) {
    return send_note(socket, own->second.note, own->second.pages);
  }
  const int shelf = shelves_[shelved_.at(id).shelf].socket.get();
  if (!send_note(shelf, {Note::Kind::fetch, id, {Secret{}}})) return false;
  const std::optional<Delivery> batch = receive_note(shelf);
  return batch && send_note(socket, batch->note, batch->pages);
} catch (const std::exception&) {
  return false;
}

void Shelves::drop(BatchId id) {
  if (const auto own = own_.extract(id)) {
    own_descriptors_ -= own.mapped().pages.size();
  } else if (const auto shelved = shelved_.extract(id)) {
    Shelf& shelf = shelves_[shelved.mapped().shelf];
    shelf.descriptors -= shelved.mapped().descriptors;
    send_note(shelf.socket.get(), {Note::Kind::close, id, {Secret{}}});
  }
}

}  // namespace moorage::peers
