#include "base/bytes.hpp"
#include "job/plan/planning.hpp"

namespace moorage {

using testing::ElementsAre;
using testing::HasSubstr;

TEST(SeveralGpus, AreNeighboursAndBringTheirCpus) {
  const Plan plan = planned(machine("dgx-1"), {{"gpus-per-worker", "3"}});
  EXPECT_EQ(gpus(plan), "0,1,2 3,4,5");
  EXPECT_EQ(variable(plan, "CUDA_VISIBLE_DEVICES"), "0,1,2 3,4,5");
  EXPECT_EQ(cpus(plan), "0-19,40-59 0-79");
  EXPECT_THAT(plan.warnings, ElementsAre(HasSubstr("leaves GPU 6, 7 without a worker")));
  EXPECT_EQ(gpus(planned(machine("dgx-1"), {{"gpus-per-worker", "all"}, {"devices", "2-5"}})),
            "2,3,4,5");
}

TEST(SeveralGpus, StartAtLocalRankInEveryVisibility) {
  OptionValues options{{"gpus-per-worker", "2"}, {"devices", "4-7"}, {"visible", "rotated"}};
  EXPECT_EQ(variable(planned(machine("dgx-1"), options), "CUDA_VISIBLE_DEVICES"),
            "4,5,6,7 6,7,4,5");
  options["visible"] = "all";
  EXPECT_EQ(variable(planned(machine("dgx-1"), options), "LOCAL_RANK"), "0 2");
}

TEST(SeveralGpus, HaveAPoolEachThatSharesTheHostLimit) {
  const Plan plan = planned(
      machine("dgx-1"), {{"gpus-per-worker", "4"}, {"memory", "overflow"}, {"host-limit", "8GiB"}});
  EXPECT_EQ(plan.workers.at(1).pool.host_limit_bytes, 1_GiB);
}

TEST(SeveralGpus, ThatCannotBeHadAreRefused) {
  const Survey dgx = machine("dgx-1");
  EXPECT_THAT(refusal(dgx, {{"gpus-per-worker", "9"}}), HasSubstr("more than the 8"));
  EXPECT_THAT(refusal(dgx, {{"gpus-per-worker", "3"}, {"workers", "3"}}),
              HasSubstr("rank 0 and rank 2 would both get GPU 0"));
  EXPECT_THAT(refusal(dgx, {{"gpus-per-worker", "2"}, {"devices", "1,1"}}), HasSubstr("twice"));
  EXPECT_THAT(refusal(machine("dgx-a100-mig-mixed"), {{"gpus-per-worker", "all"}}),
              HasSubstr("MIG slice"));
}

TEST(SeveralGpus, AreSuggestedWhenOneWorkerIsToSeeAll) {
  const Plan plan =
      planned(machine("dgx-1"), {{"workers", "1"}, {"devices", "0,1,2,3"}, {"visible", "all"}});
  EXPECT_THAT(plan.warnings, ElementsAre(HasSubstr("--gpus-per-worker")));
}

TEST(DeviceList, TakesRanges) {
  EXPECT_EQ(gpus(planned(machine("dgx-1"), {{"devices", "7, 2 - 4,0-0"}})), "7 2 3 4 0");
  for (const char* bad : {"5-2", "6-8", "0-99999999999"}) {
    EXPECT_THAT(refusal(machine("dgx-1"), {{"devices", bad}}), HasSubstr("rising range"));
  }
  EXPECT_THAT(refusal(machine("dgx-1", {{"CUDA_VISIBLE_DEVICES", "2,3"}}), {{"devices", "2-4"}}),
              HasSubstr("'4' is hidden"));
}

TEST(DeviceList, FreeLeavesOutWhatOthersUse) {
  Survey dgx = machine("dgx-1", {{"CUDA_VISIBLE_DEVICES", "0,1,2,3,4"}});
  dgx.occupancy_by_label["0"].used_bytes = 20_GiB;
  dgx.occupancy_by_label["1"].used_bytes = 500_MiB;
  dgx.occupancy_by_label["2"].holders = {{.pid = 7, .program = "python"}};
  EXPECT_EQ(gpus(planned(dgx, {{"devices", "free"}})), "1 3 4");
  EXPECT_EQ(gpus(planned(dgx, {{"devices", "Free:2"}})), "1 3");
  EXPECT_THAT(refusal(dgx, {{"devices", "free:4"}}),
              testing::AllOf(HasSubstr("3 of 5"), HasSubstr("GPU 2: python (pid 7)")));
  for (const char* bad : {"free:0", "free:", "free:x", "free:1:2", "free,3", "3,free"}) {
    EXPECT_THAT(refusal(dgx, {{"devices", bad}}), HasSubstr("write free alone"));
  }
}

}  // namespace moorage
