#include "memory/sharing/commons.hpp"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <array>
#include <filesystem>

#include "base/bytes.hpp"
#include "base/socket.hpp"
#include "memory/sharing/member_waits.hpp"
#include "memory/sharing/members.hpp"
#include "records/commons_folder.hpp"
#include "records/directory.hpp"
#include "scratch_folder.hpp"

namespace moorage::peers {
namespace {

using namespace std::chrono_literals;

std::string bytes_of_card(const Card& card) {
  return {reinterpret_cast<const char*>(&card), sizeof card};
}

class CommonsFiles : public testing::Test {
 protected:
  /// A card that is locked, as a living pool's is.
  std::string show(std::uint64_t id, const std::string& bytes) {
    locks_.push_back(std::make_unique<status::Presence>(stem(id) + ".card"));
    folder_.write(name_in_commons(id) + ".card", bytes);
    return stem(id);
  }
  [[nodiscard]] std::string stem(std::uint64_t id) const {
    return folder_.path() / name_in_commons(id);
  }

  ScratchFolder folder_;
  std::vector<std::unique_ptr<status::Presence>> locks_;
};

TEST_F(CommonsFiles, OnlyAWholeCardUnderItsOwnNameIsRead) {
  const std::string good = bytes_of_card({.holdings = {.held = 5}, .id = 1});
  const auto found = read_member_card(show(1, good));
  ASSERT_TRUE(found);
  EXPECT_EQ(found->owner, geteuid());
  EXPECT_EQ(found->card.holdings.held, 5U);

  EXPECT_FALSE(read_member_card(show(2, good)));
  EXPECT_FALSE(read_member_card(show(3, bytes_of_card({.id = 3}).substr(1))));
  EXPECT_FALSE(read_member_card(show(4, bytes_of_card({.holdings = {.held = ~0UL}, .id = 4}))));
  std::filesystem::resize_file(show(5, bytes_of_card({.id = 5})) + ".card", 64_GiB);
  EXPECT_FALSE(read_member_card(stem(5)));
}

TEST_F(CommonsFiles, NoLinkIsFollowedAndNoPipeOpened) {
  std::filesystem::rename(show(1, bytes_of_card({.id = 1})) + ".card", stem(1) + ".moved");
  std::filesystem::create_symlink(stem(1) + ".moved", stem(1) + ".card");
  ASSERT_EQ(mkfifo((stem(2) + ".card").c_str(), 0600), 0);
  std::filesystem::create_directory(stem(3) + ".card");
  for (const std::uint64_t id : {1U, 2U, 3U}) EXPECT_FALSE(read_member_card(stem(id))) << id;

  const Descriptor listener = listen_at(stem(4) + ".socket");
  std::filesystem::create_symlink(stem(4) + ".socket", stem(5) + ".socket");
  EXPECT_GE(MemberSocket::connect(stem(4) + ".socket", geteuid()).get(), 0);
  EXPECT_LT(MemberSocket::connect(stem(4) + ".socket", geteuid() + 1).get(), 0);
  EXPECT_LT(MemberSocket::connect(stem(5) + ".socket", geteuid()).get(), 0);
}

TEST_F(CommonsFiles, AnEndedPoolsCardIsRemoved) {
  show(1, bytes_of_card({.id = 1}));
  locks_.clear();
  EXPECT_FALSE(read_member_card(stem(1)));
  EXPECT_TRUE(std::filesystem::is_empty(folder_.path()));
}

TEST_F(CommonsFiles, OnlySoManyFilesAreLookedAt) {
  for (std::uint64_t id = 0; id < status::kMostFilesInCommons + 50; ++id) {
    folder_.write(name_in_commons(id) + ".card", "");
  }
  const std::size_t seen = stems_in(folder_.path()).size();
  EXPECT_GE(seen, status::kMostFilesInCommons);
  EXPECT_LE(seen, status::kMostFilesInCommons + 2);
}

TEST(MemberMessages, OneThatIsLongOrCarriesADescriptorIsNotTaken) {
  const auto received = [](const std::string& text, bool has_descriptor) {
    std::array<int, 2> ends{};
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()), 0);
    const Descriptor sender{ends[0]};
    const Descriptor file{open("/dev/null", O_RDONLY | O_CLOEXEC)};
    // Sent first, as a kernel that cannot refuse descriptors would let it be at any time.
    EXPECT_TRUE(send_message(sender.get(), text, std::vector(has_descriptor ? 1 : 0, file.get())));
    return MemberSocket{Descriptor{ends[1]}}.receive();
  };
  EXPECT_EQ(received("hello", false), "hello");
  EXPECT_EQ(received("hello", true), "");
  EXPECT_EQ(received(std::string(5000, 'x'), false), "");
}

class Waiting : public testing::Test {
 protected:
  /// False if the member was not asked.
  bool ask(uid_t member, Clock::duration takes, std::uint64_t claimed,
           std::uint64_t wanted = 256_MiB) {
    MemberWaits::Wait wait{.member = member, .wanted = wanted, .began = now_};
    if (!waits_.begin(wait)) return false;
    waits_.end(wait, claimed, now_ += takes);
    return true;
  }
  /// How often a process that is short goes on asking.
  template <typename Ask>
  static unsigned times(Ask once) {
    unsigned count = 0;
    while (count < 1000 && once()) ++count;
    return count;
  }

  MemberWaits waits_;
  Clock::time_point now_{1h};
};

TEST_F(Waiting, AMemberWhoReallyGivesIsAskedForEver) {
  EXPECT_EQ(times([&] {
              const bool was_asked = ask(1, 75ms, 0, 40_GiB) && ask(1, 7s, 20_GiB, 20_GiB) &&
                                     ask(1, 7s, 20_GiB, 20_GiB);
              waits_.note_growth(40_GiB);
              now_ += 200ms;
              return was_asked;
            }),
            1000U);
}

TEST_F(Waiting, SoIsABusyOneWhoSoonSaysNo) {
  EXPECT_EQ(times([&] {
              now_ += 1s;
              return ask(1, 225ms, 0);
            }),
            1000U);
}

TEST_F(Waiting, FalseClaimsEndHoweverFastOrSlowTheyCome) {
  EXPECT_EQ(times([&] { return ask(1, 0ms, 256_MiB); }), MemberWaits::kMostClaims);
  EXPECT_EQ(times([&] { return ask(2, 9s, 256_MiB); }), 2U);
  EXPECT_TRUE(ask(3, 0ms, 0));
}

TEST_F(Waiting, APageNowAndThenEarnsNoTime) {
  EXPECT_EQ(times([&] {
              waits_.note_growth(2_MiB);
              return ask(1, 4s, 2_MiB);
            }),
            3U);
}

TEST_F(Waiting, ManyUserIdsDoNotMultiplyTheWait) {
  uid_t member = 0;
  EXPECT_EQ(times([&] { return ask(++member, 10s, 0); }), MemberWaits::kMembersTogether);
}

TEST_F(Waiting, ASilentMemberIsLeftAloneForLongerEachTime) {
  for (const std::chrono::seconds ban : {30s, 60s, 120s}) {
    EXPECT_EQ(times([&] { return ask(1, 10s, 0); }), 1U);
    now_ += ban - 1s;
    EXPECT_FALSE(ask(1, 0s, 0));
    now_ += 1s;
  }
}

}  // namespace
}  // namespace moorage::peers
