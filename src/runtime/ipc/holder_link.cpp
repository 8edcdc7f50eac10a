#include "runtime/ipc/holder_link.hpp"

#include <fmt/core.h>
#include <poll.h>

#include "base/error.hpp"
#include "base/home.hpp"
#include "runtime/ipc/hidden_child.hpp"

namespace moorage::peers {
namespace {

/// A free or an allocation waits this long at most.
constexpr std::chrono::seconds kPatienceWithReviews{2};

}  // namespace

HolderLink::HolderLink() {
  const std::string program = home() / "libexec/holder";
  auto [ours, theirs] = connected_pair();
  socket_.emplace(std::move(ours));
  start_hidden_child(program, std::move(theirs), kExporterDescriptor);
  const std::optional<Delivery> greeting = receive_note(socket_->get());
  if (!greeting || greeting->note.tokens.size() != 1) {
    throw Error{fmt::format(
        "cannot share GPU memory, because {} did not start; install moorage again, or use "
        "--memory plain",
        program)};
  }
  name_ = greeting->note.tokens.front();
  process_ = static_cast<std::uint32_t>(greeting->note.number);
}

bool HolderLink::is_lost() {
  pollfd state{.fd = socket_->get()};
  is_lost_ = is_lost_ || state.fd < 0 || poll(&state, 1, 0) > 0;
  return is_lost_;
}

bool HolderLink::send(const Note& note, std::span<const Descriptor> pages) {
  is_reply_due_ = send_note(socket_->get(), note, pages);
  if (!is_reply_due_ && socket_->get() < 0) is_lost_ = true;
  return is_reply_due_;
}

std::optional<Note> HolderLink::take_reply() {
  std::optional<Delivery> reply = receive_note(socket_->get());
  is_reply_due_ = false;
  is_lost_ = !reply;
  if (!reply) return std::nullopt;
  ended_.insert(ended_.end(), reply->note.tokens.begin(), reply->note.tokens.end());
  return std::move(reply->note);
}

void HolderLink::tell(const Note& note, std::span<const Descriptor> pages) {
  if (is_reply_due_) take_reply();
  const std::optional<Note> reply = send(note, pages) ? take_reply() : std::nullopt;
  if (reply && reply->kind == Note::Kind::done) return;
  if (is_lost()) {
    throw Error{fmt::format("process {}, which held the shared blocks, was killed; export again",
                            process_)};
  }
  throw Error{"too many open files to share GPU memory; raise `ulimit -Hn`"};
}

std::vector<Secret> HolderLink::review() {
  if (is_reply_due_ && is_readable(socket_->get(), {})) take_reply();
  for (bool has_more = !is_reply_due_; has_more && !is_lost_;) {
    Note note{Note::Kind::review};
    const auto first = to_withdraw_.end() - static_cast<std::ptrdiff_t>(
                                                std::min(to_withdraw_.size(), Note::kMostTokens));
    note.tokens.assign(first, to_withdraw_.end());
    if (!send(note)) break;
    to_withdraw_.erase(first, to_withdraw_.end());
    if (!is_readable(socket_->get(), kPatienceWithReviews)) break;
    const std::optional<Note> reply = take_reply();
    has_more = !to_withdraw_.empty() || (reply && reply->tokens.size() == Note::kMostTokens);
  }
  return std::exchange(ended_, {});
}

}  // namespace moorage::peers
