#include "job/plan/planning.hpp"

namespace moorage {
namespace {

Plan task_plan(const Environment& environment, const OptionValues& options = {}) {
  return plan_task(machine("dgx-1", environment), parse_request(options),
                   find_task(environment).value());
}

/// What each of `tasks` Slurm tasks on one node gets, if task N sees `visible[N]`.
std::string slurm_gpus(const std::vector<std::string>& visible, Environment environment,
                       const OptionValues& options = {}) {
  environment["SLURM_NTASKS"] = environment["SLURM_TASKS_PER_NODE"] =
      std::to_string(visible.size());
  std::vector<std::string> owned;
  for (const std::string& list : visible) {
    environment["SLURM_LOCALID"] = environment["SLURM_PROCID"] = std::to_string(owned.size());
    environment["CUDA_VISIBLE_DEVICES"] = list;
    const Plan plan = task_plan(environment, options);
    EXPECT_EQ(variable(plan, "MOORAGE_LOCAL_RANK"), std::to_string(owned.size()));
    owned.push_back(gpus(plan));
  }
  return join(owned, " ");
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
      {{"MV2_COMM_WORLD_LOCAL_RANK", "5"},
       {"MV2_COMM_WORLD_RANK", "13"},
       {"MV2_COMM_WORLD_LOCAL_SIZE", "8"},
       {"MV2_COMM_WORLD_SIZE", "16"}},
      {{"FLUX_TASK_LOCAL_ID", "5"},
       {"FLUX_TASK_RANK", "13"},
       {"FLUX_JOB_NNODES", "2"},
       {"FLUX_JOB_SIZE", "16"},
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

TEST(Task, RanksCopiedForMvapichLeaveSlurmInCharge) {
  Environment task{{"SLURM_LOCALID", "1"},
                   {"SLURM_PROCID", "5"},
                   {"SLURM_NTASKS", "16"},
                   {"SLURM_NODEID", "1"},
                   {"SLURM_STEP_TASKS_PER_NODE", "4(x4)"},
                   {"SLURM_GPUS_PER_TASK", "1"},
                   {"CUDA_VISIBLE_DEVICES", "6"},
                   {"MV2_COMM_WORLD_LOCAL_RANK", "1"}};
  const auto place = [&] {
    const Plan plan = task_plan(task);
    return join({gpus(plan), variable(plan, "RANK"), variable(plan, "WORLD_SIZE")}, " ");
  };
  EXPECT_EQ(place(), "6 5 16");
  task["MV2_COMM_WORLD_RANK"] = "5";
  task["MV2_COMM_WORLD_SIZE"] = "16";
  EXPECT_EQ(place(), "6 5 16");
  // MVAPICH's own launcher, inside a task of Slurm's.
  task.erase("CUDA_VISIBLE_DEVICES");
  task["MV2_COMM_WORLD_SIZE"] = "32";
  EXPECT_EQ(place(), "1 5 32");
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

TEST(Task, KeepsAllTheGpusThatSlurmGaveIt) {
  for (const Environment& asked :
       {Environment{{"SLURM_GPUS_PER_TASK", "2"}}, Environment{{"SLURM_GPUS_PER_TASK", "v100:2"}},
        Environment{{"SLURM_TRES_PER_TASK", "cpu=4,gres/gpu=2"}},
        Environment{{"SLURM_TRES_BIND", "gres/gpu:per_task:2"}}}) {
    EXPECT_EQ(slurm_gpus({"0,1", "2,3"}, asked), "0,1 2,3");
    EXPECT_EQ(slurm_gpus({"0,1,2,3", "0,1,2,3"}, asked), "0,1 2,3") << "--gpu-bind=none";
    EXPECT_EQ(slurm_gpus({"0,1", "2,3"}, asked, {{"gpus-per-worker", "1"}}), "0 2");
  }
  EXPECT_EQ(slurm_gpus({"0,1,2,3", "0,1,2,3"}, {{"SLURM_TRES_PER_TASK", "cpu=2"}}), "0 1");
}

TEST(Task, ThoseThatSeeTheirSocketsGpusGetOneEach) {
  const std::string low = "0,1,2,3";
  const std::string high = "4,5,6,7";
  const std::vector in_blocks{low, low, low, low, high, high, high, high};
  const std::vector in_turn{low, high, low, high, low, high, low, high};
  const Environment eight{{"SLURM_GPUS_ON_NODE", "8"}};
  EXPECT_EQ(slurm_gpus(in_blocks, eight), "0 1 2 3 5 6 7 4");
  EXPECT_EQ(slurm_gpus(in_turn, eight), "0 5 2 7 1 6 3 4");
  EXPECT_EQ(slurm_gpus(in_blocks, {}), "0 1 2 3 5 6 7 4");
  EXPECT_THROW(slurm_gpus(std::vector(8, low), {{"SLURM_GPUS_ON_NODE", "4"}}), RequestError);

  // CPU 60 and those from 64 need the second word of a mask.
  const Environment by_hand{{"SLURM_CPU_BIND_LIST",
                             "0x1,0x2,0x100000,0x10000000000000000,0x4,0x8,0x400000,"
                             "0x1000000000000000"}};
  EXPECT_EQ(slurm_gpus({low, low, high, high, low, low, high, high}, by_hand), "0 1 4 5 2 3 6 7");
}

TEST(Task, FluxMayHideTheOtherTasksGpus) {
  EXPECT_EQ(gpus(task_plan({{"FLUX_TASK_LOCAL_ID", "2"},
                            {"FLUX_JOB_SIZE", "4"},
                            {"FLUX_JOB_NNODES", "1"},
                            {"CUDA_VISIBLE_DEVICES", "6"}})),
            "6");
}

TEST(Task, JaxIsToldItsOwnOrdinals) {
  Environment task{{"SLURM_LOCALID", "2"}, {"SLURM_NTASKS", "4"}};
  EXPECT_EQ(variable(task_plan(task), "JAX_LOCAL_DEVICE_IDS"), "0");
  EXPECT_EQ(variable(task_plan(task, {{"visible", "all"}, {"gpus-per-worker", "2"}}),
                     "JAX_LOCAL_DEVICE_IDS"),
            "4,5");
  task["JAX_LOCAL_DEVICE_IDS"] = "0";
  EXPECT_EQ(variable(task_plan(task), "JAX_LOCAL_DEVICE_IDS"), "inherited");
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
