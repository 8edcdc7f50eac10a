#pragma once

#include <functional>
#include <optional>

#include "memory/sharing/commons.hpp"
#include "memory/sharing/member_waits.hpp"
#include "memory/sharing/neighbourhood.hpp"
#include "memory/sharing/requests.hpp"

namespace moorage::peers {

/// A request on its way to a neighbour. Destroying it withdraws the request, unless that has begun.
class Call {
 public:
  /// Does not wait. A member of the commons gets only the patience that `MemberWaits` allows.
  Call(Neighbour neighbour, const PeerRequest& request, std::chrono::seconds patience);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  /// Nothing if it is still under way after `slice`. A neighbour that ends, is stopped or outlasts
  /// the patience has refused.
  [[nodiscard]] std::optional<Answer> wait_for(std::chrono::milliseconds slice);
  [[nodiscard]] Answer wait();

  [[nodiscard]] const Neighbour& neighbour() const { return neighbour_; }
  /// Whether the refusal came from the end of its process.
  [[nodiscard]] bool has_ended() const { return has_ended_; }

 private:
  [[nodiscard]] bool may_ask_member(std::uint64_t bytes);
  [[nodiscard]] int socket() const { return socket_ ? socket_.get() : member_socket_.get(); }
  void give_up(std::string reason);
  void look_at_card();
  void receive();
  void note_hang_up();

  Neighbour neighbour_;
  std::chrono::seconds patience_;
  Clock::time_point deadline_;
  Descriptor socket_;
  std::optional<Answer> answer_;
  bool has_ended_ = false;

  // For a member of the commons.
  MemberSocket member_socket_;
  std::optional<MemberWaits::Wait> member_wait_;
  Clock::duration waited_{};
};

/// Reads the request from a connection that was just accepted, and sends what `perform` makes of
/// it. Another user, or a message that is not a request, is refused with the reason.
void take_call(int socket, const std::function<Answer(const PeerRequest&)>& perform);

}  // namespace moorage::peers
