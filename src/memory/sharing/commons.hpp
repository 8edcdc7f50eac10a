#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "base/descriptor.hpp"
#include "memory/sharing/cards.hpp"

// The files and sockets of a commons:
//
//   ID.card     a pool's public figures; locked for as long as its process lives
//   ID.socket   where it takes the requests of members
//
// Any member can put anything there, and send anything. So no link is followed, no file of another
// is mapped, no call waits, and the work is bounded. Who owns a file, and who is at the other end
// of a socket, is asked of the kernel.
namespace moorage::peers {

/// The paths of the cards in a commons, without their endings.
[[nodiscard]] std::vector<std::string> stems_in(const std::string& commons);

struct MemberCard {
  uid_t owner = 0;
  Card card;
};
/// Nothing unless it is a living pool's. It removes what an ended one of this user's has left.
[[nodiscard]] std::optional<MemberCard> read_member_card(const std::string& stem);

/// A socket whose other end is a member's.
class MemberSocket {
 public:
  MemberSocket() = default;
  /// For a connection, or a listener.
  explicit MemberSocket(Descriptor socket);
  MemberSocket(MemberSocket&&) noexcept = default;
  MemberSocket& operator=(MemberSocket&& other) noexcept {
    std::swap(socket_, other.socket_);
    return *this;
  }
  /// A thread of its own closes it. A descriptor that the member has sent is released with it, and
  /// the member can make that wait.
  ~MemberSocket();

  /// None unless the file at `path` is itself a socket, and `owner` both has it and listens there.
  [[nodiscard]] static MemberSocket connect(const std::string& path, uid_t owner);
  /// True while so many wait to be closed that no more should be opened.
  [[nodiscard]] static bool are_too_many();

  [[nodiscard]] int get() const { return socket_.get(); }
  int release() { return socket_.release(); }
  /// The user at the other end.
  [[nodiscard]] std::optional<uid_t> member() const;
  /// The next message; empty if there is none, or if it is too long or carries descriptors.
  [[nodiscard]] std::string receive() const;

 private:
  Descriptor socket_;
};

}  // namespace moorage::peers
