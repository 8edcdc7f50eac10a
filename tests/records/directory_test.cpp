#include "records/directory.hpp"

#include <gtest/gtest.h>
#include <sys/wait.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <random>

#include "base/error.hpp"
#include "records/programs.hpp"

namespace moorage::status {
namespace {

namespace fs = std::filesystem;

Process full_record() {
  const Site site{
      .frames = {{"a b\n\\n\xff.py", 7, "<module>"}}, .source = "\\", .library = "x.so"};
  return {.host = "host",
          .pid = 7,
          .ancestors = {5, 1},
          .job = "job",
          .rank = 0,
          .start = site,
          .visible = "",
          .devices = {{.uuid = "GPU-1", .site = site, .open = true, .allocated_bytes = 1ULL << 40}},
          .late_changes = {{.value = std::nullopt, .site = site, .relied_on = true}},
          .fork = Site{}};
}

TEST(Record, ReadsBackAsItWasWritten) { EXPECT_EQ(decode(encode(full_record())), full_record()); }

TEST(Record, OneThatIsCutShortIsRefusedAndDamageDoesNoHarm) {
  const std::string text = encode(full_record());
  for (std::size_t size = 0; size < text.size(); ++size) EXPECT_FALSE(decode(text.substr(0, size)));
  std::mt19937 random{1};
  for (int round = 0; round < 300; ++round) {
    std::string damaged = text;
    damaged.insert(random() % text.size(), round % 2 == 0 ? "99999999999" : "\n");
    EXPECT_LT(decode(damaged).value_or(Process{}).devices.size(), 100U);
  }
}

class StateDirectory : public ::testing::Test {
 protected:
  void SetUp() override {
    ASSERT_NE(mkdtemp(root.data()), nullptr);
    state = root + "/state";
    setenv("MOORAGE_STATE_DIR", (state + '/').c_str(), 1);
  }
  void TearDown() override { fs::remove_all(root); }

  std::string root = fs::temp_directory_path() / "moorage-test-XXXXXX";
  std::string state;
};

TEST_F(StateDirectory, IsMadePrivateAndMustStaySo) {
  EXPECT_EQ(fs::status(state_directory()).permissions(), fs::perms::owner_all);
  fs::permissions(state, fs::perms::others_read, fs::perm_options::add);
  EXPECT_THROW((void)state_directory(), Error);
}

TEST_F(StateDirectory, MayNotBeALink) {
  fs::create_directory_symlink(root, state);
  EXPECT_THROW((void)state_directory(), Error);
}

TEST_F(StateDirectory, MayNotBelongToAnotherUser) {
  if (chown(state_directory().c_str(), geteuid() + 1, getegid()) != 0) GTEST_SKIP() << "needs root";
  EXPECT_THROW((void)state_directory(), Error);
}

TEST_F(StateDirectory, AJobsNameCannotLeaveIt) {
  const fs::path folder = job_folder("x/../../y");
  EXPECT_EQ(fs::canonical(folder).parent_path(), fs::canonical(state));
}

TEST_F(StateDirectory, AProcessLivesUntilItEndsWhateverItsPidAndItsChildren) {
  const std::string folder = job_folder("job");
  std::array<int, 2> hold{};
  ASSERT_EQ(pipe(hold.data()), 0);
  const pid_t child = fork();
  if (child == 0) {
    Publisher publisher{folder};
    // The record names a process that goes on living: the test's own.
    publisher.publish({.pid = static_cast<std::uint64_t>(getppid())});
    // Reading its own record must not drop its lock.
    const bool alive = living_workers().size() == 1 && living_workers().size() == 1;
    close(hold[1]);
    if (char byte = 0; fork() == 0) _exit(static_cast<int>(read(hold[0], &byte, 1)));
    _exit(alive ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  ASSERT_EQ(read_processes(folder).size(), 1U);
  EXPECT_FALSE(read_processes(folder)[0].alive);
  close(hold[1]);
}

TEST_F(StateDirectory, SweepingSparesTheLivingTheWatchedAndOtherFiles) {
  const WatchedFolder watched{"run"};
  Publisher{watched.path()}.publish({});
  const std::string ended = job_folder("ended");
  Publisher{ended}.publish({});
  const std::string running = job_folder("running");
  Publisher living{running};
  living.publish({});
  const std::string notes = job_folder("notes") + "/notes.txt";
  std::ofstream{notes} << "mine";

  sweep(state, 0);
  EXPECT_FALSE(fs::exists(ended));
  EXPECT_EQ(read_processes(watched.path()).size(), 1U);
  EXPECT_EQ(read_processes(running).size(), 1U);
  EXPECT_TRUE(fs::exists(notes));
}

TEST_F(StateDirectory, PruningKeepsTheLivingAndTheNewest) {
  const WatchedFolder watched{"run"};
  Publisher living{watched.path()};
  living.publish({.pid = 1});
  for (std::uint64_t pid = 2; pid <= 4; ++pid) Publisher{watched.path()}.publish({.pid = pid});
  EXPECT_EQ(watched.read_and_prune(1).size(), 4U);
  const std::vector<Process> left = read_processes(watched.path());
  ASSERT_EQ(left.size(), 2U);
  EXPECT_EQ(left[0].pid, 1U);
  EXPECT_EQ(left[1].pid, 4U);
}

TEST_F(StateDirectory, AProgramIsUnseenIfTheGuardNeverArrivedInIt) {
  using enum ProgramEvent;
  const ProgramLog log{root.c_str(), "3"};
  log.note(arrival, 10, "");
  log.note(spawn, 10, "quick");
  log.note(exec, 11, "missing");
  log.note(exec_failed, 11, "missing");
  log.note(exec, 12, "/sbin/ldconfig");
  log.note(exec, 10, "static\tone");
  const Sightings sightings = read_sightings(root);
  ASSERT_EQ(sightings.unseen.size(), 1U);
  EXPECT_EQ(sightings.unseen[0].program, "static one");
  EXPECT_EQ(sightings.unseen[0].rank, 3U);
}

}  // namespace
}  // namespace moorage::status
