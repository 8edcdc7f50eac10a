#include "job/plan/planning.hpp"

namespace moorage {

using testing::ElementsAre;
using testing::HasSubstr;

TEST(Layout, DevicesAreNamedAsListedAndKeptWithinTheInheritedOnes) {
  const Survey survey = machine("dgx-1", {{"CUDA_VISIBLE_DEVICES", "6,7,4"}});
  EXPECT_EQ(gpus(planned(survey, {{"devices", "4, gpu-9340"}})), "4 7");
  EXPECT_THAT(refusal(survey, {{"devices", "0"}}),
              HasSubstr("hidden by CUDA_VISIBLE_DEVICES='6,7,4'"));
  EXPECT_THAT(refusal(survey, {{"devices", "8"}}), HasSubstr("choose from 6, 7, 4"));
  EXPECT_THAT(refusal(survey, {{"devices", "GPU-9"}}), HasSubstr("give more of the UUID"));
  EXPECT_EQ(gpus(planned(machine("dgx-a100-mig-mixed"), {{"devices", "6:2,7,MIG-2816"}})),
            "6:2 7:0 7:1 7:2 7:3 6:6");
}

TEST(Layout, OverlapIsRefusedNamingBothRanks) {
  const Survey survey = machine("dgx-1");
  EXPECT_THAT(refusal(survey, {{"workers", "9"}}),
              HasSubstr("rank 0 and rank 8 would both get GPU 0"));
  EXPECT_THAT(refusal(survey, {{"devices", "7,1,GPU-9340"}}),
              HasSubstr("rank 0 and rank 2 would both get GPU 7"));
  EXPECT_THAT(refusal(survey, {{"tp", "2"}, {"gpu-id-step", "0"}}), HasSubstr("rank 0 and rank 1"));
  EXPECT_THAT(refusal(survey, {{"tp", "4"}, {"base-gpu-id", "6"}}), HasSubstr("rank 2 at place 8"));
}

TEST(Layout, BaseAndStepChooseAmongTheDevices) {
  EXPECT_EQ(gpus(planned(machine("dgx-1"), {{"base-gpu-id", "1"}, {"gpu-id-step", "3"}})), "1 4 7");
}

TEST(Layout, EachNodeHoldsAnUnbrokenRunOfRanks) {
  const Plan plan = planned(machine("dgx-1"), {{"tp", "2"},
                                               {"pp", "2"},
                                               {"dp", "2"},
                                               {"nnodes", "2"},
                                               {"node-rank", "1"},
                                               {"master-addr", "head"},
                                               {"base-gpu-id", "4"}});
  EXPECT_EQ(gpus(plan), "4 5 6 7");
  EXPECT_EQ(variable(plan, "RANK"), "4 5 6 7");
  EXPECT_EQ(variable(plan, "LOCAL_RANK"), "0 1 2 3");
  EXPECT_EQ(variable(plan, "WORLD_SIZE"), "8 8 8 8");
  EXPECT_EQ(plan.workers[0].env.at("MASTER_ADDR"), "head");
  EXPECT_EQ(each(plan,
                 [](const Worker& worker) {
                   return std::to_string(worker.layout->dp * 100 + worker.layout->pp * 10 +
                                         worker.layout->tp);
                 }),
            "100 101 110 111");
  EXPECT_FALSE(plan.any_port);
}

TEST(Layout, ImpossibleShapesAreRefused) {
  const Survey survey = machine("dgx-1");
  EXPECT_THAT(refusal(survey, {{"tp", "3"}, {"nnodes", "2"}}), HasSubstr("cannot share equally"));
  EXPECT_THAT(refusal(survey, {{"tp", "4"}, {"workers", "2"}}), HasSubstr("not --workers 2"));
  EXPECT_THAT(refusal(survey, {{"node-rank", "1"}}), HasSubstr("not below --nnodes 1"));
  EXPECT_THAT(refusal(survey, {{"tp", "1000000"}, {"pp", "1000000"}}), HasSubstr("too many"));
}

TEST(Layout, LocalRankIsAlwaysTheOrdinalOfTheWorkersOwnGpu) {
  const auto seeing = [](const char* visible) {
    const Plan plan = planned(machine("dgx-1"), {{"devices", "5,2,3"}, {"visible", visible}});
    return variable(plan, "CUDA_VISIBLE_DEVICES") + " at " + variable(plan, "LOCAL_RANK");
  };
  EXPECT_EQ(seeing("own"), "5 2 3 at 0 0 0");
  EXPECT_EQ(seeing("all"), "5,2,3 5,2,3 5,2,3 at 0 1 2");
  EXPECT_EQ(seeing("rotated"), "5,2,3 2,3,5 3,5,2 at 0 0 0");
}

TEST(Layout, SlicesNeverSeeEachOther) {
  const Plan plan = planned(machine("dgx-a100-mig-mixed"), {{"devices", "7:1,0"}, {"tp", "2"}});
  EXPECT_EQ(variable(plan, "CUDA_VISIBLE_DEVICES"),
            "MIG-403481db-4301-4970-1049-78b1aff71f15 GPU-0bafc611-77d2-8d46-45fd-81a3049ff607");
  EXPECT_THAT(plan.warnings, ElementsAre(HasSubstr("MIG")));
}

TEST(Layout, UuidsReplaceIndicesUnderMps) {
  const Plan plan =
      planned(machine("dgx-1", {{"CUDA_MPS_PIPE_DIRECTORY", "/run/mps"}}), {{"devices", "7"}});
  EXPECT_EQ(variable(plan, "CUDA_VISIBLE_DEVICES"), "GPU-93400b75-d2cf-1f72-6500-cfc32582631b");
}

}  // namespace moorage
