#include "base/bytes.hpp"
#include "job/plan/planning.hpp"

namespace moorage {

using testing::HasSubstr;

TEST(Budget, AShareIsOfTheWorkersOwnDevice) {
  const Plan plan = planned(machine("workstation-mixed"), {{"pool-size", "0.5"}});
  EXPECT_EQ(plan.workers[0].pool.size_bytes, 3_GiB);
  EXPECT_EQ(plan.workers[1].pool.size_bytes, 12_GiB);
  EXPECT_EQ(variable(plan, "MOORAGE_POOL_LIMIT"), "removed removed");
}

TEST(Budget, WorkersOnOneGpuDivideIt) {
  const Plan plan = planned(machine("wsl2"), {{"workers-per-gpu", "2"}, {"pool-size", "50%"}});
  EXPECT_EQ(gpus(plan), "0 0");
  EXPECT_EQ(variable(plan, "MOORAGE_POOL_SIZE"), "2147483648 2147483648");
  EXPECT_EQ(variable(plan, "MOORAGE_POOL_LIMIT"), "4294967296 4294967296");
  const Plan roomy = planned(machine("wsl2"), {{"workers-per-gpu", "2"}, {"headroom", "25%"}});
  EXPECT_EQ(roomy.workers[0].pool.limit_bytes, 3_GiB);
}

TEST(Budget, ComputeInstancesDivideTheirGpuInstance) {
  Survey survey = machine("dgx-a100-mig-mixed");
  std::vector<MigSlice>& slices = survey.inventory.gpus[7].mig;
  slices[3].gi = slices[2].gi;
  slices[3].ci = 1;
  const Plan plan = planned(survey, {{"devices", "7:2,7:3,6:0"}, {"pool-size", "1.0"}});
  EXPECT_EQ(variable(plan, "MOORAGE_POOL_SIZE"), "2550136832 2550136832 5100273664");
}

TEST(Budget, WhatCannotFitIsRefused) {
  const Survey survey = machine("wsl2");
  EXPECT_THAT(refusal(survey, {{"pool-size", "9GiB"}}),
              HasSubstr("'9GiB' is more than the 8.00 GiB"));
  EXPECT_THAT(refusal(survey, {{"pool-size", "5GiB"}, {"workers-per-gpu", "2"}}),
              HasSubstr("4.00 GiB"));
  EXPECT_THAT(refusal(survey, {{"pool-size", "0.6"}, {"pool-limit", "0.5"}}),
              HasSubstr("--pool-limit '0.5'"));
  EXPECT_THAT(refusal(survey, {{"pool-size", "0.6"}, {"headroom", "0.5"}}), HasSubstr("headroom"));
  EXPECT_THAT(refusal(survey, {{"headroom", "100%"}}), HasSubstr("leaves nothing"));
  EXPECT_THAT(refusal(survey, {{"pool-limit", "0"}}), HasSubstr("allows nothing"));
}

TEST(Budget, AutoMeansSystemMemoryOnlyWhereItWorks) {
  const OptionValues automatic{{"memory", "auto"}, {"workers", "1"}};
  EXPECT_EQ(variable(planned(machine("azure-nd-h100-v5"), automatic), "MOORAGE_MEMORY"), "system");
  EXPECT_EQ(variable(planned(machine("dgx-1"), automatic), "MOORAGE_MEMORY"), "overflow");
  EXPECT_THAT(refusal(machine("dgx-1"), {{"memory", "system"}}),
              testing::AllOf(HasSubstr("HMM or ATS"), HasSubstr("--memory auto")));
}

TEST(Budget, PagedMemorySharesWithAllAndNeedsTheGuard) {
  const Plan plan =
      planned(machine("dgx-1"), {{"memory", "paged"}, {"host-limit", "1GiB"}, {"workers", "1"}});
  EXPECT_EQ(variable(plan, "MOORAGE_MEMORY"), "paged");
  EXPECT_EQ(variable(plan, "MOORAGE_SHARE"), "torch,cupy,numba,rmm,jax,tensorflow,native");
  EXPECT_EQ(plan.workers[0].pool.host_limit_bytes, 1_GiB);
  const OptionValues chosen{{"memory", "paged"}, {"share", "cupy"}, {"workers", "1"}};
  EXPECT_EQ(variable(planned(machine("dgx-1"), chosen), "MOORAGE_SHARE"), "cupy");
  EXPECT_THAT(refusal(machine("dgx-1"), {{"memory", "paged"}, {"guard", "off"}}),
              HasSubstr("leave out --guard off or use --memory overflow"));
}

TEST(Budget, HostMemoryIsHalfOfWhatTheJobMayUseDividedAmongWorkers) {
  Survey survey = machine("dgx-1");
  const auto limit = [&](const OptionValues& options) {
    return planned(survey, options).workers[0].pool.host_limit_bytes;
  };
  EXPECT_EQ(limit({{"memory", "overflow"}}), std::nullopt);
  survey.inventory.host_memory_bytes = 512_GiB;
  EXPECT_EQ(limit({{"memory", "overflow"}}), 32_GiB);
  EXPECT_EQ(limit({}), std::nullopt);
  survey.constraints.memory_limit_bytes = 64_GiB;
  EXPECT_EQ(limit({{"memory", "managed"}}), 4_GiB);
  EXPECT_EQ(limit({{"memory", "overflow"}, {"host-limit", "48GiB"}}), 6_GiB);
  EXPECT_THAT(refusal(survey, {{"memory", "overflow"}, {"host-limit", "65GiB"}}),
              HasSubstr("the cgroup's limit of 64.00 GiB"));
}

TEST(Budget, MemorySharedWithTheHostIsCountedOnce) {
  Survey survey = machine("dgx-spark-gb10");
  survey.constraints.memory_limit_bytes = 64_GiB;
  const PoolPlan pool = planned(survey, {{"memory", "auto"}}).workers[0].pool;
  EXPECT_EQ(pool.limit_bytes, 32_GiB);
  EXPECT_EQ(pool.host_limit_bytes, 0);
}

}  // namespace moorage
