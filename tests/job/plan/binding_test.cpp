#include "job/plan/planning.hpp"

namespace moorage {

using testing::ElementsAre;
using testing::HasSubstr;

TEST(Binding, CoresAreDealtWholeAndInRuns) {
  const Plan plan = planned(machine("dgx-1"), {{"devices", "0,1,2,7"}, {"bind", "cores"}});
  EXPECT_EQ(cpus(plan), "0-6,40-46 7-13,47-53 14-19,54-59 20-39,60-79");
  EXPECT_EQ(variable(plan, "OMP_NUM_THREADS"), "7 7 6 20");
}

TEST(Binding, AWorkerWithNoCpusNearItStillGetsCoresOfItsOwn) {
  const Plan plan =
      planned(machine("polaris"), {{"devices", "0,3"}, {"bind", "cores"}, {"cpus", "0-1"}});
  EXPECT_EQ(cpus(plan), "0 1");
  EXPECT_THAT(refusal(machine("polaris"), {{"bind", "cores"}, {"cpus", "0-1,32-33"}}),
              HasSubstr("no core left"));
}

TEST(Binding, NoneKeepsAllThatIsAllowed) {
  const Plan plan = planned(machine("dgx-1"), {{"devices", "4"}, {"bind", "none"}});
  EXPECT_EQ(cpus(plan), "0-79");
  EXPECT_TRUE(plan.workers[0].memory_nodes.empty());
}

TEST(Binding, CpusOutsideTheJobAreCutOrRefused) {
  Survey survey = machine("dgx-1");
  survey.constraints.cpus = IdSet::parse("0-9");
  const Plan plan = planned(survey, {{"devices", "0"}, {"cpus", "8-11"}});
  EXPECT_EQ(cpus(plan), "8-9");
  EXPECT_THAT(plan.warnings, ElementsAre(HasSubstr("10-11")));
  EXPECT_THAT(refusal(survey, {{"cpus", "20"}}), HasSubstr("choose from 0-9"));
}

TEST(Binding, AForbiddenMemoryNodeIsLeftUnbound) {
  Survey survey = machine("dgx-1");
  survey.constraints.memory_nodes = {0};
  const Plan plan = planned(survey, {{"devices", "0,4"}});
  EXPECT_EQ(plan.workers[0].memory_nodes.str(), "0");
  EXPECT_EQ(plan.workers[1].memory_nodes.str(), "");
  EXPECT_THAT(plan.warnings, ElementsAre(HasSubstr("near GPU 4")));
}

TEST(Binding, ANodeWithoutCpusOrWithoutMemoryIsNeverChosen) {
  Survey survey = machine("dgx-1");
  survey.inventory.numa_nodes.push_back({.id = 2});
  survey.constraints.memory_nodes.insert(2);
  survey.inventory.gpus[4].numa_node = 2;
  survey.inventory.numa_nodes[0].memory_bytes = 0;
  const Plan plan = planned(survey, {{"devices", "0,4"}});
  EXPECT_EQ(plan.workers[0].memory_nodes.str(), "");
  EXPECT_EQ(plan.workers[1].memory_nodes.str(), "1");
}

TEST(Binding, ThreadCountsFitTheShareOfCoresAndTheQuota) {
  Survey survey = machine("dgx-1");
  EXPECT_EQ(variable(planned(survey, {{"workers", "5"}}), "MKL_NUM_THREADS"), "5 5 5 5 20");
  survey.constraints.cpu_quota = 6.5;
  EXPECT_EQ(variable(planned(survey, {{"workers", "2"}}), "OMP_NUM_THREADS"), "3 3");
}

TEST(Binding, TheUsersThreadCountsStand) {
  const Plan omp = planned(machine("wsl2", {{"OMP_NUM_THREADS", "2"}}));
  EXPECT_EQ(variable(omp, "OMP_NUM_THREADS") + " " + variable(omp, "MKL_NUM_THREADS"),
            "inherited inherited");
  const Plan mkl = planned(machine("wsl2", {{"MKL_NUM_THREADS", "2"}}));
  EXPECT_EQ(variable(mkl, "OMP_NUM_THREADS") + " " + variable(mkl, "MKL_NUM_THREADS"),
            "8 inherited");
}

}  // namespace moorage
