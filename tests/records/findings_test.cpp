#include "records/findings.hpp"

#include <gmock/gmock.h>

#include "base/bytes.hpp"
#include "records/wording.hpp"

namespace moorage::status {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

std::string gpu(std::uint64_t number) {
  return "GPU-abcdef00-0000-0000-0000-00000000000" + std::to_string(number);
}

/// A living worker that sees every GPU, and has contexts on `devices`.
Process worker(std::uint64_t rank, std::initializer_list<std::uint64_t> devices) {
  Process process{.host = "a", .pid = 100 + rank, .born = 10, .last_seen = 20, .job = "job"};
  process.rank = process.local_rank = rank;
  process.assigned_uuid = gpu(rank);
  process.sees_assigned = process.alive = true;
  for (const std::uint64_t device : devices) {
    process.devices.push_back({.uuid = gpu(device), .ordinal = device});
  }
  return process;
}

Process assigned_to(std::uint64_t device, Process process) {
  process.assigned_uuid = gpu(device);
  return process;
}

Process unplaced(Process process) {
  process.assigned_uuid.clear();
  return process;
}

std::vector<std::string> kinds(const std::vector<Process>& processes, const Rules& rules = {}) {
  std::vector<std::string> names;
  for (const Finding& finding : judge(processes, rules)) names.emplace_back(name_of(finding.kind));
  return names;
}

TEST(Findings, OneMistakeInManyWorkersIsOneFinding) {
  const auto findings = judge({worker(0, {0}), worker(2, {0, 2}), worker(1, {0, 3, 1})});
  ASSERT_EQ(findings.size(), 1U);
  EXPECT_EQ(who(findings[0].processes), "ranks 1 and 2");
  EXPECT_THAT(findings[0].devices, ElementsAre(gpu(0), gpu(3)));
  EXPECT_FALSE(findings[0].fails_job);
}

TEST(Findings, ManyWorkersAreNamedAsRanges) {
  std::vector<Process> processes{{.rank = 900}, {.rank = 2}, {.rank = 1}, {.rank = 1}};
  for (std::uint64_t rank = 4; rank < 896; ++rank) processes.push_back({.rank = rank});
  EXPECT_EQ(who(processes), "ranks 1, 2, 4-895 and 900");
  processes.push_back({.pid = 901});
  EXPECT_EQ(who(processes), "rank 1, rank 2, ranks 4-895, rank 900 and pid 901");
}

TEST(Findings, AWorkerSharesAGpuOnceItIsClearThatItWorksThere) {
  Process lost = worker(1, {0});
  lost.devices[0].allocated_bytes = 2_MiB;
  EXPECT_THAT(kinds({worker(0, {0}), lost}), ElementsAre("stray_context"));

  Process ended = lost;
  ended.alive = false;
  Process busy = lost;
  busy.devices[0].allocated_bytes = 256_MiB;
  Process blinkered = lost;
  blinkered.sees_assigned = false;
  for (const Process& intruder : {ended, busy, blinkered}) {
    EXPECT_THAT(kinds({worker(0, {0}), intruder}), ElementsAre("stray_context", "shared_device"));
  }
}

TEST(Findings, AHelperProcessDoesNotMoveItsWorker) {
  Process helper = worker(1, {0});
  helper.sees_assigned = false;
  EXPECT_THAT(kinds({worker(0, {0}), worker(1, {1}), helper}), ElementsAre("stray_context"));
}

TEST(Findings, OnlyWorkersOfOneJobHostAndTimeCanShare) {
  const Process second = assigned_to(0, worker(1, {0}));
  EXPECT_THAT(kinds({worker(0, {0}), second}), ElementsAre("shared_device"));

  std::vector<Process> innocents(4, second);
  innocents[0].host = "b";
  innocents[1].job = "other";
  innocents[2].born = 21;
  innocents[3].rank = 0;
  for (const Process& other : innocents) EXPECT_THAT(kinds({worker(0, {0}), other}), IsEmpty());
}

TEST(Findings, WorkersPerGpuIsALimit) {
  std::vector<Process> workers;
  for (std::uint64_t rank = 0; rank < 3; ++rank) {
    EXPECT_THAT(kinds(workers), IsEmpty());
    workers.push_back(assigned_to(0, worker(rank, {0})));
    workers.back().workers_per_gpu = 2;
  }
  EXPECT_THAT(kinds(workers), ElementsAre("shared_device"));
}

TEST(Findings, AnUnplacedWorkersOwnGpuIsInferred) {
  const Rules infer{.infer_workers = true};
  const std::vector torchrun{unplaced(worker(0, {0})), unplaced(worker(1, {1, 0}))};
  EXPECT_THAT(kinds(torchrun), IsEmpty());
  ASSERT_THAT(kinds(torchrun, infer), ElementsAre("stray_context"));
  EXPECT_THAT(judge(torchrun, infer)[0].devices, ElementsAre(gpu(0)));
  EXPECT_THAT(kinds({unplaced(worker(0, {0, 1})), unplaced(worker(1, {2, 3}))}, infer), IsEmpty());
}

TEST(Wording, TheUsersLineIsTheInnermostOutsideLibraries) {
  Site site{.frames = {{"<string>", 1, "<module>"},
                       {"/usr/lib/python3.12/runpy.py", 9, "run_path"},
                       {"/job/train.py", 3, "<module>"},
                       {"/job/model.py", 8, "<module>"},
                       {"/env/lib/python3.12/site-packages/thinc/compat.py", 12, "<module>"},
                       {"<string>", 2, "__init__"}},
            .source = "import thinc",
            .library = "runtime.so"};
  EXPECT_EQ(site_text(site, ""),
            "at       /job/model.py:8: import thinc\n"
            "imports  /job/train.py:3 > /job/model.py:8 > thinc/compat.py:12\n"
            "library  thinc (thinc/compat.py:12), through runtime.so\n");
  site.frames.erase(site.frames.begin() + 2, site.frames.begin() + 4);
  EXPECT_THAT(line_text(site), HasSubstr("<string>:1"));
}

}  // namespace
}  // namespace moorage::status
