#include "plan/planning.hpp"

namespace moorage {
namespace {

Plan task_plan(const Environment& environment, const OptionValues& options = {}) {
  return plan_task(machine("dgx-1", environment), parse_request(options),
                   find_task(environment).value());
}

}  // namespace

TEST(Task, EachLauncherGivesTheSameWorker) {
  const Environment launchers[] = {
      {{"LOCAL_RANK", "5"},
       {"RANK", "13"},
       {"LOCAL_WORLD_SIZE", "8"},
       {"WORLD_SIZE", "16"},
       {"SLURM_LOCALID", "0"}},
      {{"OMPI_COMM_WORLD_LOCAL_RANK", "5"},
       {"OMPI_COMM_WORLD_RANK", "13"},
       {"OMPI_COMM_WORLD_LOCAL_SIZE", "8"},
       {"OMPI_COMM_WORLD_SIZE", "16"},
       {"SLURM_LOCALID", "0"}},
      {{"MPI_LOCALRANKID", "5"}, {"PMI_RANK", "13"}, {"MPI_LOCALNRANKS", "8"}, {"PMI_SIZE", "16"}},
      {{"SLURM_LOCALID", "5"},
       {"SLURM_PROCID", "13"},
       {"SLURM_NTASKS", "16"},
       {"SLURM_NODEID", "2"},
       {"SLURM_STEP_TASKS_PER_NODE", "4(x2),8"}}};
  for (const Environment& environment : launchers) {
    const Plan plan = task_plan(environment, {{"bind", "cores"}, {"visible", "all"}});
    EXPECT_EQ(gpus(plan) + " " + cpus(plan), "5 25-29,65-69");
    for (const auto& [name, value] : Environment{{"RANK", "13"},
                                                 {"LOCAL_RANK", "5"},
                                                 {"WORLD_SIZE", "16"},
                                                 {"LOCAL_WORLD_SIZE", "8"}}) {
      EXPECT_EQ(variable(plan, name), value);
    }
  }
  EXPECT_FALSE(find_task({}));
}

TEST(Task, SlurmsFirstHostIsTheMaster) {
  const Plan plan = task_plan({{"SLURM_LOCALID", "0"},
                               {"SLURM_NTASKS", "4"},
                               {"SLURM_TASKS_PER_NODE", "1(x4)"},
                               {"SLURM_STEP_NODELIST", "gpu[07-08,12]-ib,login1"}});
  EXPECT_EQ(variable(plan, "MASTER_ADDR"), "gpu07-ib");
}

TEST(Task, CpusThatTheLauncherDealtAreNotDealtAgain) {
  const Plan plan = task_plan(
      {{"SLURM_LOCALID", "1"}, {"SLURM_NTASKS", "2"}, {"SLURM_CPU_BIND_LIST", "0x0F,0xF0"}},
      {{"bind", "cores"}, {"cpus", "4-7"}});
  EXPECT_EQ(cpus(plan) + " " + variable(plan, "OMP_NUM_THREADS"), "4-7 4");
}

TEST(Task, MoreTasksThanGpusOverlapUnlessAsked) {
  const Environment crowded{{"SLURM_LOCALID", "1"},
                            {"SLURM_NTASKS", "2"},
                            {"SLURM_GPUS_ON_NODE", "1"},
                            {"CUDA_VISIBLE_DEVICES", "3"}};
  EXPECT_THAT([&] { task_plan(crowded); },
              testing::ThrowsMessage<RequestError>(testing::HasSubstr("rank 0 and rank 1")));
  EXPECT_EQ(gpus(task_plan(crowded, {{"workers-per-gpu", "2"}})), "3");
}

TEST(Task, ABatchScriptIsNotATask) {
  Environment environment{
      {"SLURMD_NODENAME", "gpu07"}, {"SLURM_LOCALID", "0"}, {"SLURM_NTASKS", "32"}};
  EXPECT_FALSE(find_task(environment));
  environment["SLURM_STEP_ID"] = "0";
  EXPECT_TRUE(find_task(environment));
}

TEST(Task, NonsenseIsRefused) {
  EXPECT_THROW((void)find_task({{"LOCAL_RANK", "one"}}), RequestError);
  EXPECT_THROW((void)find_task({{"LOCAL_RANK", "2"}, {"LOCAL_WORLD_SIZE", "2"}}), RequestError);
  EXPECT_THROW(task_plan({{"LOCAL_RANK", "0"}, {"WORLD_SIZE", "2"}}, {{"tp", "4"}}), RequestError);
}

}  // namespace moorage
