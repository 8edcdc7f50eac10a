#include "memory/sharing/calls.hpp"

#include <gmock/gmock.h>
#include <sys/socket.h>

#include <array>

#include "base/socket.hpp"

namespace moorage::peers {
namespace {

struct Line {
  Line() {
    std::array<int, 2> ends{};
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()), 0);
    asker.reset(ends[0]);
    taker.reset(ends[1]);
    send_message(asker.get(), encode(PeerRequest{PeerRequest::Kind::sleep}));
  }
  /// Whether the request was performed.
  [[nodiscard]] bool take() const {
    bool was_performed = false;
    take_call(taker.get(), [&](const PeerRequest&) {
      was_performed = true;
      return Answer{.text = "asleep"};
    });
    return was_performed;
  }
  [[nodiscard]] std::string answer() const {
    return decode_answer(receive_message(asker.get()).bytes).value_or(Answer{}).text;
  }

  Descriptor asker;
  Descriptor taker;
};

TEST(Calls, ARequestIsPerformedAndAnswered) {
  const Line line;
  EXPECT_TRUE(line.take());
  EXPECT_EQ(line.answer(), "asleep");
}

TEST(Calls, ARequestThatWasGivenUpIsNotPerformed) {
  const Line line;
  shutdown(line.asker.get(), SHUT_RDWR);
  EXPECT_FALSE(line.take());
}

/// The folder keeps out all others, but not root.
TEST(Calls, AnotherUsersRequestIsRefusedWithTheReason) {
  constexpr uid_t kNobody = 65534;
  const Line line;
  const uid_t ours = geteuid();
  if (ours == kNobody || seteuid(kNobody) != 0) GTEST_SKIP() << "only root can be two users";
  EXPECT_FALSE(line.take());
  ASSERT_EQ(seteuid(ours), 0);
  EXPECT_THAT(line.answer(), testing::HasSubstr("another user"));
}

}  // namespace
}  // namespace moorage::peers
