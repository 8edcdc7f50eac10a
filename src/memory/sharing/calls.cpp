#include "memory/sharing/calls.hpp"

#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <system_error>
#include <thread>

#include "base/socket.hpp"
#include "driver/gpu/context.hpp"
#include "memory/sharing/members.hpp"
#include "memory/sharing/timeouts.hpp"

namespace moorage::peers {
namespace {

using namespace std::chrono_literals;

/// What has happened on the socket; zero for nothing.
int events_on(int socket, std::chrono::milliseconds patience) {
  pollfd waiting{.fd = socket, .events = POLLIN | POLLRDHUP};
  return poll(&waiting, 1, static_cast<int>(patience.count())) > 0 ? waiting.revents : 0;
}

Answer refusal(std::string reason) {
  return {.outcome = Answer::Outcome::refused, .text = std::move(reason)};
}

}  // namespace

Call::Call(Neighbour neighbour, const PeerRequest& request, std::chrono::seconds patience)
    : neighbour_{std::move(neighbour)}, patience_{patience}, deadline_{Clock::now() + patience} {
  if (neighbour_.member && !may_ask_member(request.bytes)) {
    give_up("its user has kept this process waiting too long");
    return;
  }
  look_at_card();
  if (answer_) return;
  if (neighbour_.member) {
    member_socket_ = MemberSocket::connect(neighbour_.stem + ".socket", *neighbour_.member);
  } else {
    socket_ = connect_at(neighbour_.stem + ".socket");
  }
  if (socket() >= 0 && send_message(socket(), encode(request))) return;
  give_up("it cannot be reached: " + std::generic_category().message(errno));
}

Call::~Call() {
  // A child that was forked meanwhile has the socket too, so closing ours would not be noticed.
  shutdown(socket_.get(), SHUT_RDWR);
  if (!member_wait_) return;
  const Clock::time_point now = Clock::now();
  member_wait_->began = now - waited_;
  // The end of a process is taken to free memory, so it is a claim like any other.
  const std::uint64_t claimed = has_ended_ ? member_wait_->wanted : answer_ ? answer_->bytes : 0;
  gpu::if_possible([&] { member_waits().end(*member_wait_, claimed, now); });
}

bool Call::may_ask_member(std::uint64_t bytes) {
  MemberWaits::Wait wait{.member = *neighbour_.member, .wanted = bytes, .began = Clock::now()};
  if (!member_waits().begin(wait)) return false;
  member_wait_ = wait;
  patience_ = std::min(patience_, MemberWaits::patience_for(bytes));
  deadline_ = wait.began + patience_;
  return true;
}

void Call::give_up(std::string reason) { answer_ = refusal(std::move(reason)); }

void Call::look_at_card() {
  has_ended_ = !neighbour_.refresh();
  if (has_ended_) {
    give_up("it has ended");
  } else if (neighbour_.card.is_silent(Clock::now())) {
    give_up("it does not answer; resume it if it is stopped");
  }
}

void Call::receive() {
  const std::string bytes =
      member_wait_ ? member_socket_.receive() : receive_message(socket_.get()).bytes;
  answer_ = decode_answer(bytes);
  if (answer_ && member_wait_) answer_ = member_answer(*answer_, member_wait_->wanted);
  if (answer_) return;
  if (bytes.empty()) {
    note_hang_up();
  } else {
    give_up("its answer makes no sense; use the same release of moorage for both");
  }
}

/// A process that ends loses its card's lock a moment before or after its sockets.
void Call::note_hang_up() {
  const auto deadline = Clock::now() + 200ms;
  while (neighbour_.refresh() && Clock::now() < deadline) std::this_thread::sleep_for(5ms);
  has_ended_ = !neighbour_.refresh();
  give_up(has_ended_ ? "it has ended" : "it has hung up; it may have run out of threads or memory");
}

std::optional<Answer> Call::wait_for(std::chrono::milliseconds slice) {
  if (answer_) return answer_;
  const Clock::time_point began = Clock::now();
  if (events_on(socket(), slice) != 0) {
    receive();
  } else if (Clock::now() > deadline_) {
    give_up(fmt::format("it has not finished in {} s", patience_.count()));
  } else {
    look_at_card();
  }
  waited_ += Clock::now() - began;
  return answer_;
}

Answer Call::wait() {
  for (;;) {
    if (std::optional<Answer> answer = wait_for(50ms)) return *std::move(answer);
  }
}

void take_call(int socket, const std::function<Answer(const PeerRequest&)>& perform) {
  const bool is_ours = admit(socket);
  // An asker that gave up, as when this process was stopped, no longer wants it done.
  if (events_on(socket, timeouts.silence) != POLLIN) return;
  const std::optional<PeerRequest> request = decode_request(receive_message(socket).bytes);
  const Answer answer =
      !is_ours ? refusal("it belongs to another user; run the command as that user")
      : request
          ? perform(*request)
          : refusal("it does not know that request; use the same release of moorage for both");
  send_message(socket, encode(answer));
}

}  // namespace moorage::peers
